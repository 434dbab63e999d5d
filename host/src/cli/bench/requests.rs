//! The worst latency of short requests on one stream, beside a deep queue on another.

use std::time::Duration;

use hotbay::{Buffer, Matmul, Result, Stream};

use super::{Figure, Setting, clock, ensure_right, left_out};

/// How long one product should take alone. A request is one product.
const REQUEST: Duration = Duration::from_millis(8);
/// How long the deep queue should take alone.
const QUEUE: Duration = Duration::from_secs(3);
const SMALLEST_SIDE: usize = 32;
const LARGEST_SIDE: usize = 8192;

/// A square product of ones on a stream of its own.
struct Product {
    stream: Stream,
    side: usize,
    ones: Buffer<f32>,
    out: Buffer<f32>,
}

impl Product {
    fn new(setting: &Setting, side: usize) -> Result<Self> {
        setting.need_room(2 * side * side * size_of::<f32>())?;
        let stream = setting.stream.context().create_stream()?;
        let (mut ones, out) = (stream.alloc(side * side)?, stream.alloc_zeroed(side * side)?);
        stream.fill(&mut ones, 1.0)?;
        Ok(Self { stream, side, ones, out })
    }

    fn queue(&mut self) -> Result<()> {
        let Self { stream, side, ones, out } = self;
        stream.matmul(Matmul::new(*side, *side, *side), &*ones, &*ones, out)
    }

    /// Queues the product and waits for it. Returns how long that took.
    fn request(&mut self) -> Result<Duration> {
        clock::time(|| self.queue().and_then(|()| self.stream.synchronize()))
    }

    fn check(&self) -> Result<()> {
        let is_right = self.stream.download(&self.out)?.iter().all(|&x| x == self.side as f32);
        ensure_right(is_right, "the product is wrong")
    }
}

/// Finds a product that takes about [`REQUEST`], and returns it with the time that it does take.
fn calibrate(setting: &Setting) -> Result<(Product, Duration)> {
    let mut side = SMALLEST_SIDE;
    loop {
        let mut product = Product::new(setting, side)?;
        let mut times = (0..7).map(|_| product.request()).collect::<Result<Vec<_>>>()?;
        times.sort();
        let time = times[times.len() / 2];
        if side == SMALLEST_SIDE && time > 2 * REQUEST {
            return Err(left_out("the device's smallest product is too slow"));
        }
        if time >= REQUEST * 7 / 8 {
            return Ok((product, time));
        }
        if side == LARGEST_SIDE {
            return Err(left_out("the device's largest product is too quick"));
        }
        // The time grows with the cube of the side, once the cost of the call no longer shows.
        let growth = REQUEST.div_duration_f64(time).cbrt().min(2.0);
        side = ((side as f64 * growth) as usize).next_multiple_of(16).min(LARGEST_SIDE);
    }
}

/// Makes requests one after another for as long as the deep queue lasts, and with `swaps` until a
/// swap has ended that began when the queue was full. The figure is the median of several such
/// runs' slowest requests.
pub fn beside_queue(setting: &Setting, swaps: bool) -> Result<Figure> {
    let (mut short, time) = calibrate(setting)?;
    let mut deep = Product::new(setting, short.side)?;
    let depth = QUEUE.div_duration_f64(time).ceil() as usize;
    let (host, plugin) = (&setting.host, setting.accelerator.plugin());
    let worst = clock::median_of(|| {
        (0..depth).try_for_each(|_| deep.queue())?;
        let drained = deep.stream.record()?;
        std::thread::scope(|scope| {
            let swap = scope.spawn(|| if swaps { host.reload(plugin).map(drop) } else { Ok(()) });
            let mut worst = short.request()?;
            while !(swap.is_finished() && drained.is_done()?) {
                worst = worst.max(short.request()?);
            }
            swap.join().expect("it does not panic").map(|()| worst)
        })
    })?;
    short.check().and_then(|()| deep.check()).map(|()| worst.into())
}
