//! The encoder: from sentences to embeddings. Activations are matrices with a row for each token.

use hotbay::{Arg, Buffer, Matmul, Stream, WatchedOp, args};
use tokenizers::{Encoding, Tokenizer, TruncationParams};

use crate::kernels::Kernels;
use crate::weights::{Affine, Config, Layer, Weights};
use crate::{Result, files};

/// The model was tuned to read no further.
const MOST_TOKENS: usize = 256;
const SENTENCES_IN_A_BATCH: usize = 32;

pub struct Model {
    tokenizer: Tokenizer,
    config: Config,
    weights: Weights,
    kernels: Kernels,
    stream: Stream,
    linear: WatchedOp,
}

/// Sentences that are padded to one length.
struct Batch {
    /// Each one's length without its padding.
    lengths: Buffer<u32>,
    len: usize,
}

impl Model {
    pub fn load(folder: &files::Folder, stream: Stream) -> Result<Self> {
        let config: Config =
            folder.read(files::CONFIG, |file| Ok(serde_json::from_slice(file)?))?;
        let mut tokenizer = folder.read(files::TOKENIZER, |file| Tokenizer::from_bytes(file))?;
        let truncation = TruncationParams { max_length: MOST_TOKENS, ..Default::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation))?;
        let weights =
            folder.read(files::WEIGHTS, |file| Weights::upload(file, &config, &stream))?;
        // SAFETY: the weights have the config's shapes, `embed_batch` checks the tokens against
        // them, and every other table is allocated here with an element for each row.
        let kernels = unsafe { Kernels::compile(stream.context()) }?;
        let linear = stream.context().watch_op("hotbay.linear/1", serde_json::Value::Null);
        Ok(Self { tokenizer, config, weights, kernels, stream, linear })
    }

    /// An embedding of length 1 for each sentence.
    pub fn embed(&self, sentences: &[String]) -> Result<Vec<Vec<f32>>> {
        let encode = |sentence: &String| self.tokenizer.encode_fast(sentence.as_str(), true);
        let encodings = sentences.iter().map(encode).collect::<Result<Vec<Encoding>>>()?;
        // Sentences of like length share a batch, so that little of it is padding.
        let mut order: Vec<usize> = (0..sentences.len()).collect();
        order.sort_by_key(|&index| encodings[index].len());
        let mut embeddings = vec![Vec::new(); sentences.len()];
        for batch in order.chunks(SENTENCES_IN_A_BATCH) {
            let tokens: Vec<_> = batch.iter().map(|&index| encodings[index].get_ids()).collect();
            let rows = self.embed_batch(&tokens)?;
            for (&index, row) in batch.iter().zip(rows.chunks(self.config.hidden_size)) {
                embeddings[index] = row.to_vec();
            }
        }
        Ok(embeddings)
    }

    fn embed_batch(&self, sentences: &[&[u32]]) -> Result<Vec<f32>> {
        let Self { config, weights, kernels, stream, .. } = self;
        let lengths: Vec<u32> = sentences.iter().map(|tokens| tokens.len() as u32).collect();
        let len = lengths.iter().copied().max().unwrap_or(0) as usize;
        let mut ids = vec![0; sentences.len() * len];
        for (row, tokens) in sentences.iter().enumerate() {
            ids[row * len..][..tokens.len()].copy_from_slice(tokens);
        }
        let is_unknown = |&id: &u32| id as usize >= config.vocab_size;
        if len > config.max_position_embeddings || ids.iter().any(is_unknown) {
            return Err("the tokenizer does not belong to these weights".into());
        }
        let (ids, batch) = (stream.upload(&ids)?, Batch { lengths: stream.upload(&lengths)?, len });

        let mut x = stream.alloc(ids.len() * config.hidden_size)?;
        let Weights { words, positions, segments, .. } = weights;
        let tables = args![len as i64, &ids, words, positions, segments, &mut x];
        stream.run(&kernels.gather, (ids.len(), config.hidden_size), tables)?;
        self.normalize(&mut x, &weights.norm)?;
        for layer in &weights.layers {
            let attended = self.attend(&x, layer, &batch)?;
            self.add_and_normalize(&mut x, &self.linear(&attended, &layer.mix)?, &layer.mix_norm)?;
            let mut wide = self.linear(&x, &layer.widen)?;
            stream.run(&kernels.gelu, wide.len(), args![&mut wide])?;
            self.add_and_normalize(
                &mut x,
                &self.linear(&wide, &layer.narrow)?,
                &layer.narrow_norm,
            )?;
        }
        Ok(stream.download(&self.pool(&x, &batch)?)?)
    }

    fn linear(&self, x: &Buffer<f32>, Affine { weight, bias }: &Affine) -> Result<Buffer<f32>> {
        let (inputs, outputs) = (weight.len() / bias.len(), bias.len());
        let tokens = x.len() / inputs;
        let mut y = self.stream.alloc::<f32>(tokens * outputs)?;
        if let Some(op) = self.linear.get()? {
            self.stream
                .call(&op, args![x.shaped([tokens, inputs])?, weight, Arg::none(), bias, &mut y])?;
            return Ok(y);
        }
        self.stream.matmul(
            Matmul::new(tokens, inputs, outputs).transpose_b(),
            x,
            weight,
            &mut y,
        )?;
        self.stream.run(&self.kernels.add_bias, (tokens, outputs), args![bias, &mut y])?;
        Ok(y)
    }

    /// Each head has a band of the columns, which the products use where it lies.
    fn attend(&self, x: &Buffer<f32>, layer: &Layer, batch: &Batch) -> Result<Buffer<f32>> {
        let Self { config, stream, .. } = self;
        let (hidden, heads) = (config.hidden_size, config.num_attention_heads);
        let (len, sentences, band) = (batch.len, batch.lengths.len(), hidden / heads);
        // A token's row holds its query, its key and its value.
        let (projected, wide) = (self.linear(x, &layer.project)?, 3 * hidden);
        let [query, key, value] = [0, hidden, 2 * hidden];

        let square = len * len;
        let compare = Matmul::new(len, band, len)
            .transpose_b()
            .alpha(1.0 / (band as f64).sqrt())
            .batch(sentences)
            .leading(wide, wide, len)
            .strides(len * wide, len * wide, square);
        let blend = Matmul::new(len, len, band)
            .batch(sentences)
            .leading(len, wide, hidden)
            .strides(square, len * wide, len * hidden);

        let mut scores = stream.alloc::<f32>(heads * sentences * square)?;
        let places = || (0..heads).map(|head| (head * band, head * sentences * square));
        for (col, score) in places() {
            let (queries, keys) = (projected.slice(query + col..)?, projected.slice(key + col..)?);
            stream.matmul(compare, queries, keys, scores.slice_mut(score..)?)?;
        }
        self.softmax(&mut scores, batch)?;
        let mut attended = stream.alloc::<f32>(x.len())?;
        for (col, score) in places() {
            let values = projected.slice(value + col..)?;
            stream.matmul(blend, scores.slice(score..)?, values, attended.slice_mut(col..)?)?;
        }
        Ok(attended)
    }

    fn softmax(&self, scores: &mut Buffer<f32>, Batch { lengths, len }: &Batch) -> Result<()> {
        let Self { kernels, stream, .. } = self;
        let extent = (scores.len() / len, *len);
        let mut per_row = stream.alloc::<f32>(extent.0)?;
        stream.run(&kernels.peak, extent, args![lengths, &*scores, &mut per_row])?;
        stream.run(&kernels.exponential, extent, args![lengths, &per_row, &mut *scores])?;
        stream.sum(&*scores, &mut per_row)?;
        Ok(stream.run(&kernels.divide, extent, args![&per_row, scores])?)
    }

    fn add_and_normalize(&self, x: &mut Buffer<f32>, y: &Buffer<f32>, norm: &Affine) -> Result<()> {
        self.stream.axpy(1.0, y, &mut *x)?;
        self.normalize(x, norm)
    }

    fn normalize(&self, x: &mut Buffer<f32>, Affine { weight, bias }: &Affine) -> Result<()> {
        let Self { config, kernels, stream, .. } = self;
        let extent = (x.len() / config.hidden_size, config.hidden_size);
        let (mut mean, mut variance) =
            (stream.alloc::<f32>(extent.0)?, stream.alloc::<f32>(extent.0)?);
        stream.run(&kernels.mean, extent, args![&*x, &mut mean])?;
        stream.run(&kernels.variance, extent, args![&*x, &mean, &mut variance])?;
        let epsilon = config.layer_norm_eps;
        Ok(stream.run(
            &kernels.layer_norm,
            extent,
            args![epsilon, &mean, &variance, weight, bias, x],
        )?)
    }

    /// The direction of the mean of each sentence's tokens.
    fn pool(&self, x: &Buffer<f32>, Batch { lengths, len }: &Batch) -> Result<Buffer<f32>> {
        let Self { config, kernels, stream, .. } = self;
        let extent = (lengths.len(), config.hidden_size);
        let mut pooled = stream.alloc::<f32>(extent.0 * extent.1)?;
        let width = config.hidden_size as i64;
        stream.run(&kernels.pool, (pooled.len(), *len), args![width, lengths, x, &mut pooled])?;
        let mut squares = stream.alloc::<f32>(extent.0)?;
        stream.run(&kernels.square_sum, extent, args![&pooled, &mut squares])?;
        stream.run(&kernels.unit_length, extent, args![&squares, &mut pooled])?;
        Ok(pooled)
    }
}
