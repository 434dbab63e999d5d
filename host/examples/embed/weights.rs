//! A BERT encoder's sizes, and its weights on the device.

use hotbay::{Buffer, Stream};
use safetensors::{Dtype, SafeTensors};

use crate::Result;

#[derive(serde::Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layer_norm_eps: f32,
    pub max_position_embeddings: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub type_vocab_size: usize,
    pub vocab_size: usize,
}

pub struct Weights {
    pub words: Buffer<f32>,
    pub positions: Buffer<f32>,
    pub segments: Buffer<f32>,
    pub norm: Affine,
    pub layers: Vec<Layer>,
}

pub struct Layer {
    /// The queries', keys' and values' weights, stacked: one wide product is quicker than three.
    pub project: Affine,
    pub mix: Affine,
    pub mix_norm: Affine,
    pub widen: Affine,
    pub narrow: Affine,
    pub narrow_norm: Affine,
}

/// A bias for each output, and for each a row of weights; or, in a layer norm, one weight.
pub struct Affine {
    pub weight: Buffer<f32>,
    pub bias: Buffer<f32>,
}

impl Weights {
    /// Every tensor is checked against the config's sizes, which the kernels rely on.
    pub fn upload(file: &[u8], config: &Config, stream: &Stream) -> Result<Self> {
        let (hidden, wide) = (config.hidden_size, config.intermediate_size);
        if config.num_attention_heads == 0 || !hidden.is_multiple_of(config.num_attention_heads) {
            return Err("the config's heads do not divide its hidden size".into());
        }
        let tensors = SafeTensors::deserialize(file)?;
        let stack = |names: &[String], end: &str, shape: &[usize]| -> Result<Buffer<f32>> {
            let mut values = Vec::<f32>::new();
            for name in names.iter().map(|name| format!("{name}.{end}")) {
                let tensor = tensors.tensor(&name)?;
                if (tensor.dtype(), tensor.shape()) != (Dtype::F32, shape) || shape.contains(&0) {
                    return Err(
                        format!("{name} is not an f32 tensor of the shape {shape:?}").into()
                    );
                }
                values
                    .extend(tensor.data().chunks_exact(4).map(bytemuck::pod_read_unaligned::<f32>));
            }
            Ok(stream.upload(&values)?)
        };
        let affine = |names: &[String], shape: &[usize]| -> Result<Affine> {
            let weight = stack(names, "weight", shape)?;
            Ok(Affine { weight, bias: stack(names, "bias", &shape[..1])? })
        };
        let layer = |index: usize| -> Result<Layer> {
            let within = |name: &str| format!("encoder.layer.{index}.{name}");
            let part = |name, shape| affine(&[within(name)], shape);
            let roles = ["query", "key", "value"].map(|it| within(&format!("attention.self.{it}")));
            let (square, row) = (&[hidden, hidden][..], &[hidden][..]);
            let (widening, narrowing) = ([wide, hidden], [hidden, wide]);
            Ok(Layer {
                project: affine(&roles, square)?,
                mix: part("attention.output.dense", square)?,
                mix_norm: part("attention.output.LayerNorm", row)?,
                widen: part("intermediate.dense", &widening)?,
                narrow: part("output.dense", &narrowing)?,
                narrow_norm: part("output.LayerNorm", row)?,
            })
        };
        let table = |name, rows| stack(&[format!("embeddings.{name}")], "weight", &[rows, hidden]);
        Ok(Self {
            words: table("word_embeddings", config.vocab_size)?,
            positions: table("position_embeddings", config.max_position_embeddings)?,
            segments: table("token_type_embeddings", config.type_vocab_size)?,
            norm: affine(&["embeddings.LayerNorm".to_owned()], &[hidden])?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        })
    }
}
