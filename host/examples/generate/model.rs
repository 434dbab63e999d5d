//! The decoder: from some tokens to the next. Activations are matrices with a row for each token.

use hotbay::{
    Arg, Buffer, Element, Frozen, Kernel, Matmul, NamedOp, Result, Slice, SliceMut, Stream,
    WatchedOp, args,
};
use serde_json::json;

use crate::files::{self, Folder};
use crate::kernels::Kernels;
use crate::weights::{Config, Elements, Format, Layer, Matrix, Weights};

/// A longer prompt is read in parts, which bounds the activations' memory.
pub const MOST_AT_ONCE: usize = 256;

pub struct Model {
    config: Config,
    weights: Weights,
    kernels: Kernels,
    stream: Stream,
    /// Linear and attention, unless they are not to be used.
    named: Option<[WatchedOp; 2]>,
}

/// The keys and the values of each layer, with a row for each position.
pub struct Cache {
    layers: Vec<[Buffer<f32>; 2]>,
    len: usize,
}

/// One pass over the model, with the named ops that were provided when it began.
struct Step<'a> {
    config: &'a Config,
    kernels: &'a Kernels,
    stream: &'a Stream,
    linear: Option<NamedOp>,
    attention: Option<NamedOp>,
    /// The positions of its tokens.
    start: usize,
    end: usize,
    /// For each token, the cosines and then the sines by which its heads are turned.
    turns: Buffer<f32>,
}

impl Model {
    pub fn load(
        folder: &Folder,
        stream: Stream,
        format: Option<Format>,
        is_named: bool,
    ) -> crate::Result<Self> {
        let (config, context) =
            (folder.read(files::CONFIG, |file| Config::parse(file))?, stream.context());
        let weights =
            folder.read(files::WEIGHTS, |file| Weights::load(file, &config, &stream, format))?;
        // SAFETY: the weights have the config's shapes, none of which is empty. Every other table is made
        // here, with an element for each place that is read.
        let kernels = unsafe { Kernels::compile(context) }?;
        let named = is_named.then(|| {
            let attention = context.watch_op("hotbay.attention/1", json!({ "causal": true }));
            [context.watch_op("hotbay.linear/1", json!({})), attention]
        });
        Ok(Self { config, weights, kernels, stream, named })
    }

    /// The weights may have a few more rows than the tokenizer has tokens, as padding.
    pub fn check_vocabulary(&self, tokens: usize) -> crate::Result<()> {
        let rows = self.config.vocab_size;
        if (rows - rows / 10..=rows).contains(&tokens) {
            return Ok(());
        }
        Err(format!(
            "the tokenizer has {tokens} tokens, and the weights have {rows}; use one model's files"
        )
        .into())
    }

    /// How many tokens may follow a prompt. It fails if the model cannot read the prompt.
    pub fn room_after(&self, prompt: &[u32]) -> crate::Result<usize> {
        let (most, len) = (self.config.max_position_embeddings, prompt.len());
        if prompt.iter().any(|&token| token as usize >= self.config.vocab_size) {
            return Err("the tokenizer does not belong to these weights".into());
        }
        let room = most.checked_sub(len).filter(|_| len > 0);
        Ok(room.ok_or_else(|| format!("the prompt has {len} tokens; give one with 1 to {most}"))?)
    }

    pub fn is_end(&self, token: u32) -> bool {
        let end = &self.config.eos_token_id;
        *end == token || end.as_array().is_some_and(|all| all.contains(&token.into()))
    }

    /// The plugin that serves each named op now.
    pub fn providers(&self) -> Vec<String> {
        let ops = self.named.iter().flatten().filter_map(|op| op.get().ok()?);
        ops.filter_map(|op| op.providers().into_iter().next()).collect()
    }

    pub fn cache(&self, positions: usize) -> Result<Cache> {
        let room = || self.stream.alloc(positions * self.config.key_size());
        let layers = self.weights.layers.iter().map(|_| Ok([room()?, room()?]));
        Ok(Cache { layers: layers.collect::<Result<_>>()?, len: 0 })
    }

    /// Adds tokens to the cache, and returns the likeliest next one. A failure adds none.
    pub fn next_token(&self, tokens: &[u32], cache: &mut Cache) -> Result<u32> {
        let Self { config, weights, kernels, stream, named } = self;
        let (start, end) = (cache.len, cache.len + tokens.len());
        let [linear, attention] = match named {
            Some([linear, attention]) => [linear.get()?, attention.get()?],
            None => [None, None],
        };
        let turns =
            stream.upload(&(start..end).flat_map(|it| turns(config, it)).collect::<Vec<_>>())?;
        let step = Step { config, kernels, stream, linear, attention, start, end, turns };

        let mut x = stream.upload(&weights.embed(tokens))?;
        for (layer, cached) in weights.layers.iter().zip(&mut cache.layers) {
            let attended =
                step.attend(&step.normalize((&x).into(), &layer.attention_norm)?, layer, cached)?;
            stream.axpy(1.0, &step.linear(&attended, &layer.mix)?, &mut x)?;
            let normal = step.normalize((&x).into(), &layer.network_norm)?;
            let (gate, mut wide) =
                (step.linear(&normal, &layer.gate)?, step.linear(&normal, &layer.up)?);
            stream.run(&kernels.gate, wide.len(), args![&gate, &mut wide])?;
            stream.axpy(1.0, &step.linear(&wide, &layer.down)?, &mut x)?;
        }
        let last = step.normalize(x.slice(x.len() - config.hidden_size..)?, &weights.norm)?;
        let scores = stream.download(&step.linear(&last, &weights.head)?)?;
        cache.len = end;
        let best = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        Ok(scores.iter().position(|&score| score == best).unwrap_or(0) as u32)
    }
}

fn turns(config: &Config, position: usize) -> impl Iterator<Item = f32> {
    let half = config.head_size() / 2;
    let angles =
        (0..half).map(move |it| position as f32 / config.rope_theta.powf(it as f32 / half as f32));
    angles.clone().map(f32::cos).chain(angles.map(f32::sin))
}

impl Step<'_> {
    fn normalize(&self, x: Slice<f32>, weight: &Frozen<f32>) -> Result<Buffer<f32>> {
        let Self { config, kernels, stream, .. } = self;
        let extent = (x.len() / config.hidden_size, config.hidden_size);
        let (mut squares, mut out) = (stream.alloc::<f32>(extent.0)?, stream.alloc(x.len())?);
        stream.run(&kernels.mean_square, extent, args![x, &mut squares])?;
        stream.run(
            &kernels.normalize,
            extent,
            args![config.rms_norm_eps, &squares, weight, x, &mut out],
        )?;
        Ok(out)
    }

    fn linear(&self, x: &Buffer<f32>, matrix: &Matrix) -> Result<Buffer<f32>> {
        let mut out = self.stream.alloc(x.len() / matrix.inputs * matrix.outputs)?;
        self.linear_into(x, matrix, (&mut out).into()).map(|()| out)
    }

    fn linear_into(&self, x: &Buffer<f32>, matrix: &Matrix, out: SliceMut<f32>) -> Result<()> {
        let (Self { kernels, stream, .. }, &Matrix { outputs, inputs, ref elements }) =
            (self, matrix);
        let tokens = x.len() / inputs;
        if let Some(op) = &self.linear {
            let (weights, scales) = match elements {
                Elements::F32(weights) => (weights.into(), Arg::none()),
                Elements::Bf16(weights) => (weights.into(), Arg::none()),
                Elements::F16(weights) => (weights.into(), Arg::none()),
                Elements::Q8(weights, scales) => (weights.into(), scales.into()),
            };
            return stream.call(
                op,
                &mut [x.shaped([tokens, inputs])?, weights, scales, Arg::none(), out.into()],
            );
        }
        // The factors of a built-in product have one type.
        let shape = Matmul::new(tokens, inputs, outputs).transpose_b();
        match elements {
            Elements::F32(weights) => stream.matmul(shape, x, weights, out),
            Elements::Bf16(weights) => {
                stream.matmul(shape, &self.narrow(x, &kernels.to_bf16)?, weights, out)
            }
            Elements::F16(weights) => {
                stream.matmul(shape, &self.narrow(x, &kernels.to_f16)?, weights, out)
            }
            Elements::Q8(weights, scales) => {
                let extent = (tokens * outputs, inputs);
                stream.run(
                    &kernels.quantized_product,
                    extent,
                    args![outputs as i64, x, weights, scales, out],
                )
            }
        }
    }

    fn narrow<T: Element>(&self, x: &Buffer<f32>, kernel: &Kernel) -> Result<Buffer<T>> {
        let mut out = self.stream.alloc(x.len())?;
        self.stream.run(kernel, x.len(), args![x, &mut out]).map(|()| out)
    }

    fn rotate(&self, x: &Buffer<f32>, out: SliceMut<f32>) -> Result<()> {
        let (half, tokens) = (self.config.head_size() / 2, self.end - self.start);
        let halves = (x.len() / half / tokens) as i64;
        self.stream.run(
            &self.kernels.rotate,
            (x.len() / half, half),
            args![halves, &self.turns, x, out],
        )
    }

    /// Each head has a band of the columns, which is used where it lies.
    fn attend(
        &self,
        x: &Buffer<f32>,
        layer: &Layer,
        [keys, values]: &mut [Buffer<f32>; 2],
    ) -> Result<Buffer<f32>> {
        let &Self { config, stream, start, end, .. } = self;
        let (band, hidden, width) = (config.head_size(), config.hidden_size, config.key_size());
        let (mut queries, mut out) = (stream.alloc(x.len())?, stream.alloc(x.len())?);
        self.rotate(&self.linear(x, &layer.query)?, (&mut queries).into())?;
        self.rotate(&self.linear(x, &layer.key)?, keys.slice_mut(start * width..end * width)?)?;
        self.linear_into(x, &layer.value, values.slice_mut(start * width..end * width)?)?;

        let Some(op) = &self.attention else {
            return self.attend_by_products(&queries, [keys, values], &mut out).map(|()| out);
        };
        let own = ([config.num_attention_heads, end - start, band], [band, hidden, 1]);
        let cached = ([config.num_key_value_heads, end, band], [band, width, 1]);
        let (keys, values) =
            (keys.strided(cached.0, cached.1)?, values.strided(cached.0, cached.1)?);
        stream.call(
            op,
            args![queries.strided(own.0, own.1)?, keys, values, out.strided_mut(own.0, own.1)?],
        )?;
        Ok(out)
    }

    /// A batch is the heads that share one head of keys and values.
    fn attend_by_products(
        &self,
        queries: &Buffer<f32>,
        [keys, values]: [&Buffer<f32>; 2],
        out: &mut Buffer<f32>,
    ) -> Result<()> {
        let &Self { config, kernels, stream, start, end, .. } = self;
        let (band, hidden, width) = (config.head_size(), config.hidden_size, config.key_size());
        let (tokens, group) = (end - start, hidden / width);
        let compare = Matmul::new(tokens, band, end)
            .transpose_b()
            .alpha(1.0 / (band as f64).sqrt())
            .batch(group)
            .leading(hidden, width, end)
            .strides(band, 0, tokens * end);
        let blend = Matmul::new(tokens, end, band)
            .batch(group)
            .leading(end, width, hidden)
            .strides(tokens * end, 0, band);

        let extent = (config.num_attention_heads * tokens, end);
        let (mut scores, mut per_row) =
            (stream.alloc::<f32>(extent.0 * end)?, stream.alloc::<f32>(extent.0)?);
        let places = || {
            (0..config.num_key_value_heads)
                .map(|it| (it * group * band, it * band, it * group * tokens * end))
        };
        for (own, shared, score) in places() {
            stream.matmul(
                compare,
                queries.slice(own..)?,
                keys.slice(shared..)?,
                scores.slice_mut(score..)?,
            )?;
        }
        stream.run(&kernels.peak, extent, args![tokens as i64, &scores, &mut per_row])?;
        stream.run(&kernels.exponential, extent, args![tokens as i64, &per_row, &mut scores])?;
        stream.sum(&scores, &mut per_row)?;
        stream.run(&kernels.divide, extent, args![&per_row, &mut scores])?;
        for (own, shared, score) in places() {
            stream.matmul(
                blend,
                scores.slice(score..)?,
                values.slice(shared..)?,
                out.slice_mut(own..)?,
            )?;
        }
        Ok(())
    }
}
