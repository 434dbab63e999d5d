//! A Llama model's sizes, and its frozen weights.

use hotbay::{Element, Frozen, MappedFile, Stream, bf16, f16};
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::Result;

/// The weights that share a scale in `hotbay.linear/1`.
pub const SCALED_TOGETHER: usize = 32;

#[derive(serde::Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    intermediate_size: usize,
    pub max_position_embeddings: usize,
    pub num_attention_heads: usize,
    num_hidden_layers: usize,
    /// Without it, each head has keys of its own.
    #[serde(default)]
    pub num_key_value_heads: usize,
    pub vocab_size: usize,
    pub rms_norm_eps: f32,
    #[serde(default = "first_llamas_theta")]
    pub rope_theta: f32,
    /// One, or a list.
    pub eos_token_id: Value,
    #[serde(default)]
    tie_word_embeddings: bool,
}

fn first_llamas_theta() -> f32 {
    10_000.0
}

impl Config {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let keys: Value = serde_json::from_slice(file)?;
        let is_plain = |key: &str| match key {
            "model_type" => keys[key] == "llama",
            "hidden_act" => keys[key].is_null() || keys[key] == "silu",
            _ => keys[key].is_null() || keys[key] == false,
        };
        let deciding = [
            "model_type",
            "hidden_act",
            "rope_scaling",
            "rope_interleaved",
            "attention_bias",
            "mlp_bias",
        ];
        if let Some(key) = deciding.into_iter().find(|key| !is_plain(key)) {
            return Err(format!(
                "this example runs plain Llama models, and not one with this `{key}`"
            )
            .into());
        }
        let mut config: Self = serde_json::from_value(keys)?;
        if config.num_key_value_heads == 0 {
            config.num_key_value_heads = config.num_attention_heads;
        }
        if config.rope_theta < 1.0 || config.rms_norm_eps < 0.0 {
            return Err(
                "its `rope_theta` must be at least 1, and its `rms_norm_eps` at least 0".into()
            );
        }
        let (heads, shared) = (config.num_attention_heads, config.num_key_value_heads);
        if heads == 0
            || !heads.is_multiple_of(shared)
            || !config.hidden_size.is_multiple_of(heads.saturating_mul(2))
        {
            return Err("its numbers of heads do not divide each other and the hidden size".into());
        }
        Ok(config)
    }

    pub fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    /// The size of one position's keys, and of its values.
    pub fn key_size(&self) -> usize {
        self.num_key_value_heads * self.head_size()
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    F32,
    Bf16,
    F16,
    /// 8 bits, with a scale for each 32
    Q8,
}

pub enum Elements {
    F32(Frozen<f32>),
    Bf16(Frozen<bf16>),
    F16(Frozen<f16>),
    /// With the scales.
    Q8(Frozen<i8>, Frozen<f32>),
}

/// It has a row of `inputs` weights for each of its `outputs`.
pub struct Matrix {
    pub outputs: usize,
    pub inputs: usize,
    pub elements: Elements,
}

pub struct Layer {
    pub attention_norm: Frozen<f32>,
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub mix: Matrix,
    pub network_norm: Frozen<f32>,
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

pub struct Weights {
    /// A few rows are read at each step, so the host does that.
    words: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Frozen<f32>,
    pub head: Matrix,
}

/// One tensor in the mapped file.
struct Tensor {
    file: MappedFile,
    bytes: std::ops::Range<usize>,
    format: Format,
    /// The length of a row.
    cols: usize,
}

impl Tensor {
    fn widen(&self, bytes: &[u8]) -> Vec<f32> {
        let halves = bytes.as_chunks().0.iter();
        match self.format {
            Format::Bf16 => halves.map(|&it| bf16::from_le_bytes(it).to_f32()).collect(),
            Format::F16 => halves.map(|&it| f16::from_le_bytes(it).to_f32()).collect(),
            _ => bytemuck::pod_collect_to_vec(bytes),
        }
    }

    fn values(&self) -> Vec<f32> {
        self.widen(&self.file[self.bytes.clone()])
    }

    /// It stays in the file if it is `wanted` as it is stored.
    fn load<T: Element>(
        &self,
        stream: &Stream,
        wanted: Format,
        convert: fn(f32) -> T,
    ) -> Result<Frozen<T>> {
        Ok(match wanted == self.format {
            true => stream.context().map_file(&self.file, self.bytes.clone())?,
            false => stream
                .upload(&self.values().into_iter().map(convert).collect::<Vec<_>>())?
                .freeze()?,
        })
    }

    fn quantize(&self, stream: &Stream) -> Result<Elements> {
        let (mut weights, mut scales) = (Vec::new(), Vec::new());
        for group in self.values().chunks(self.cols).flat_map(|row| row.chunks(SCALED_TOGETHER)) {
            let scale = group.iter().fold(0.0_f32, |most, it| most.max(it.abs())) / 127.0;
            weights.extend(group.iter().map(|it| (it / scale).round() as i8));
            scales.push(scale);
        }
        Ok(Elements::Q8(stream.upload(&weights)?.freeze()?, stream.upload(&scales)?.freeze()?))
    }
}

impl Weights {
    /// Every tensor is checked against the config's sizes, which the kernels rely on.
    pub fn load(
        file: &MappedFile,
        config: &Config,
        stream: &Stream,
        format: Option<Format>,
    ) -> Result<Self> {
        let tensors = SafeTensors::deserialize(file)?;
        let tensor = |name: &str, shape: &[usize]| -> Result<Tensor> {
            let tensor = tensors.tensor(&format!("{name}.weight"))?;
            let formats =
                [(Dtype::F32, Format::F32), (Dtype::BF16, Format::Bf16), (Dtype::F16, Format::F16)];
            let format = formats.into_iter().find(|(it, _)| *it == tensor.dtype());
            let Some((_, format)) =
                format.filter(|_| tensor.shape() == shape && !shape.contains(&0))
            else {
                return Err(
                    format!("{name} is not a tensor of floats of the shape {shape:?}").into()
                );
            };
            let start = tensor.data().as_ptr().addr() - file.as_ptr().addr();
            let bytes = start..start + tensor.data().len();
            Ok(Tensor { file: file.clone(), bytes, format, cols: shape[shape.len() - 1] })
        };
        let matrix = |name: &str, outputs: usize, inputs: usize| -> Result<Matrix> {
            let tensor = tensor(name, &[outputs, inputs])?;
            let elements = match format.unwrap_or(tensor.format) {
                wanted @ Format::F32 => Elements::F32(tensor.load(stream, wanted, f32::from)?),
                wanted @ Format::Bf16 => {
                    Elements::Bf16(tensor.load(stream, wanted, bf16::from_f32)?)
                }
                wanted @ Format::F16 => {
                    Elements::F16(tensor.load(stream, wanted, f16::from_f32)?)
                }
                Format::Q8 => tensor.quantize(stream)?,
            };
            Ok(Matrix { outputs, inputs, elements })
        };
        let (hidden, wide, keys) =
            (config.hidden_size, config.intermediate_size, config.key_size());
        let norm = |name: &str| tensor(name, &[hidden])?.load(stream, Format::F32, f32::from);
        let layer = |index: usize| -> Result<Layer> {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            Ok(Layer {
                attention_norm: norm(&name("input_layernorm"))?,
                query: matrix(&name("self_attn.q_proj"), hidden, hidden)?,
                key: matrix(&name("self_attn.k_proj"), keys, hidden)?,
                value: matrix(&name("self_attn.v_proj"), keys, hidden)?,
                mix: matrix(&name("self_attn.o_proj"), hidden, hidden)?,
                network_norm: norm(&name("post_attention_layernorm"))?,
                gate: matrix(&name("mlp.gate_proj"), wide, hidden)?,
                up: matrix(&name("mlp.up_proj"), wide, hidden)?,
                down: matrix(&name("mlp.down_proj"), hidden, wide)?,
            })
        };
        let count = config.num_hidden_layers;
        if tensors.tensor(&format!("model.layers.{count}.input_layernorm.weight")).is_ok() {
            return Err(format!("it has more layers than the config's {count}").into());
        }
        let head = if config.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" };
        Ok(Self {
            words: tensor("model.embed_tokens", &[config.vocab_size, hidden])?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: norm("model.norm")?,
            head: matrix(head, config.vocab_size, hidden)?,
        })
    }

    /// A row for each token, all of which must be in the vocabulary.
    pub fn embed(&self, tokens: &[u32]) -> Vec<f32> {
        let Tensor { file, bytes, format, cols } = &self.words;
        let size = cols * if *format == Format::F32 { 4 } else { 2 };
        let row =
            |&token: &u32| self.words.widen(&file[bytes.clone()][token as usize * size..][..size]);
        tokens.iter().flat_map(row).collect()
    }
}
