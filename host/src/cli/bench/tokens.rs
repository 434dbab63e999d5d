//! The products of one token of a small language model, alone or beside another stream's prompt.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hotbay::{Arg, Buffer, Matmul, NamedOp, Result, Stream, args};

use super::{Figure, Setting, clock, ensure_right};

/// The model's products are all alike, and each has weights of its own.
const PRODUCTS: usize = 120;
const K: usize = 576;
const N: usize = 1536;
const PROMPT_TOKENS: usize = 256;

/// One stream's pass over the model.
struct Pass<'a> {
    stream: Stream,
    weights: &'a Buffer<f32>,
    /// Without it, the products are built-in ones.
    linear: Option<&'a NamedOp>,
    x: Buffer<f32>,
    out: Buffer<f32>,
}

impl Pass<'_> {
    fn run(&mut self) -> Result<()> {
        let Self { stream, weights, linear, x, out } = self;
        let m = x.len() / K;
        for product in 0..PRODUCTS {
            let weights = weights.slice(product * N * K..(product + 1) * N * K)?;
            match linear {
                Some(op) => stream.call(
                    op,
                    args![x.shaped([m, K])?, weights, Arg::none(), Arg::none(), &mut *out],
                )?,
                None => {
                    stream.matmul(Matmul::new(m, K, N).transpose_b(), &*x, weights, &mut *out)?
                }
            }
        }
        stream.synchronize()
    }
}

pub fn token(setting: &Setting, is_named: bool, has_company: bool) -> Result<Figure> {
    let context = setting.stream.context();
    let linear =
        is_named.then(|| context.op("hotbay.linear/1", serde_json::Value::Null)).transpose()?;
    setting.need_room(PRODUCTS * N * K * size_of::<f32>())?;
    let mut weights = context.alloc(PRODUCTS * N * K)?;
    setting.stream.fill(&mut weights, 1.0)?;
    let pass = |m: usize| -> Result<Pass> {
        let stream = context.create_stream()?;
        let (x, out) = (stream.upload(&vec![1.0; m * K])?, stream.alloc(m * N)?);
        Ok(Pass { stream, weights: &weights, linear: linear.as_ref(), x, out })
    };
    let (mut token, mut prompt, is_over) =
        (pass(1)?, pass(PROMPT_TOKENS)?, AtomicBool::new(!has_company));
    let median = std::thread::scope(|scope| {
        let company = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                prompt.run()?;
            }
            Ok(())
        });
        let median = clock::median(|| token.run());
        is_over.store(true, Relaxed);
        company.join().expect("it does not panic").and(median)
    })?;
    let is_right = token.stream.download(&token.out)?.iter().all(|&sum| sum == K as f32);
    ensure_right(is_right, "the product is wrong").map(|()| median.into())
}
