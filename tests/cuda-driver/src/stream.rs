//! Streams and events. Work runs as late as the driver's contract allows.

use std::collections::VecDeque;

use crate::entries;
use crate::memory::Memory;
use crate::state::{Code, INVALID_HANDLE, NOT_READY, State, misuse, require};

/// The number of pieces of work that a stream has been given, at some moment.
#[derive(Clone, Copy)]
struct Point {
    stream: u64,
    position: u64,
}

type Job = Box<dyn FnOnce(&Memory) -> Result<(), Code> + Send>;

enum Work {
    Run(Job),
    WaitFor(Point),
    Record(u64),
}

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) priority: i32,
    pending: VecDeque<Work>,
    done: u64,
    polls: u32,
}

#[derive(Default)]
pub(crate) struct Event {
    point: Option<Point>,
    is_timed: bool,
    time: Option<u64>,
}

impl State {
    pub(crate) fn queue(
        &mut self,
        device: usize,
        stream: u64,
        job: impl FnOnce(&Memory) -> Result<(), Code> + Send + 'static,
    ) -> Result<(), Code> {
        self.streams.get(device, stream)?.pending.push_back(Work::Run(Box::new(job)));
        Ok(())
    }

    fn end(&mut self, device: usize, stream: u64) -> Result<Point, Code> {
        let own = self.streams.get(device, stream)?;
        Ok(Point { stream, position: own.done + own.pending.len() as u64 })
    }

    fn recorded(&mut self, device: usize, event: u64) -> Result<Point, Code> {
        let point = self.events.get(device, event)?.point;
        point.ok_or_else(|| misuse(INVALID_HANDLE, "an event was used before it was recorded"))
    }

    /// The stream of `point`, if it has yet to get there. One that was destroyed has.
    fn behind(&mut self, point: Point) -> Option<&mut Stream> {
        let (_, stream) = self.streams.all.get_mut(&point.stream)?;
        (stream.done < point.position).then_some(stream)
    }

    /// Runs the work before `point`, and of other streams' work only what that waits for.
    fn reach(&mut self, device: usize, point: Point) -> Result<(), Code> {
        while let Some(stream) = self.behind(point) {
            stream.done += 1;
            match stream.pending.pop_front().expect("a point lies within its stream") {
                Work::WaitFor(other) => self.reach(device, other)?,
                Work::Record(event) => {
                    if let Some((_, event)) = self.events.all.get_mut(&event) {
                        event.time = Some(self.clock);
                    }
                }
                Work::Run(job) => {
                    self.clock += 1;
                    job(&self.memory)
                        .inspect_err(|&code| self.devices[device].lost = Some(code))?;
                }
            }
        }
        Ok(())
    }

    fn poll(&mut self, device: usize, point: Point) -> Result<(), Code> {
        let (hold, delay) = (self.script.hold, self.script.delay_polls);
        if let Some(stream) = self.behind(point) {
            stream.polls += 1;
            if hold || stream.polls <= delay {
                return Err(NOT_READY);
            }
            stream.polls = 0;
        }
        self.reach(device, point)
    }

    pub(crate) fn finish_device(&mut self, device: usize) -> Result<(), Code> {
        let own = self.streams.all.iter().filter(|(_, (owner, _))| *owner == device);
        for stream in own.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            let end = self.end(device, stream)?;
            self.reach(device, end)?;
        }
        Ok(())
    }
}

entries! {
    fn cuStreamCreateWithPriority(state in device, stream: *mut u64, flags: u32, priority: i32) {
        require(flags == 1, "a stream that waits for the default stream")?;
        let priority = priority.clamp(-5, 0);
        *stream = state.streams.add(device, Stream { priority, ..Stream::default() });
    }

    fn cuStreamDestroy_v2(state in device, stream: u64) {
        let end = state.end(device, stream)?;
        state.reach(device, end)?;
        let bound = state.blas.all.values().any(|(_, handle)| handle.stream == stream);
        require(!bound, "a stream was destroyed while cuBLAS pointed to it")?;
        state.streams.remove(device, stream)?;
    }

    fn cuStreamQuery(state in device, stream: u64) {
        let end = state.end(device, stream)?;
        state.poll(device, end)?;
    }

    fn cuStreamSynchronize(state in device, stream: u64) {
        let end = state.end(device, stream)?;
        state.reach(device, end)?;
    }

    fn cuStreamWaitEvent(state in device, stream: u64, event: u64, flags: u32) {
        require(flags == 0, "a flag for graph capture")?;
        let point = state.recorded(device, event)?;
        state.streams.get(device, stream)?.pending.push_back(Work::WaitFor(point));
    }

    fn cuEventCreate(state in device, event: *mut u64, flags: u32) {
        require(matches!(flags, 0 | 2), "an event's flag that is not simulated")?;
        state.timed_events += u64::from(flags == 0);
        *event = state.events.add(device, Event { is_timed: flags == 0, ..Event::default() });
    }

    fn cuEventDestroy_v2(state in device, event: u64) {
        state.events.remove(device, event)?;
    }

    fn cuEventRecord(state in device, event: u64, stream: u64) {
        let Event { point, is_timed, .. } = state.events.get(device, event)?;
        require(point.is_none() || !*is_timed, "a timed event was recorded twice")?;
        state.streams.get(device, stream)?.pending.push_back(Work::Record(event));
        state.events.get(device, event)?.point = Some(state.end(device, stream)?);
    }

    fn cuEventQuery(state in device, event: u64) {
        let point = state.recorded(device, event)?;
        state.poll(device, point)?;
    }

    fn cuEventSynchronize(state in device, event: u64) {
        let point = state.recorded(device, event)?;
        state.reach(device, point)?;
    }

    fn cuEventElapsedTime(state in device, millis: *mut f32, from: u64, to: u64) {
        let mut time = |event| {
            let Event { is_timed, time, .. } = *state.events.get(device, event)?;
            require(is_timed, "an untimed event was timed")?;
            time.ok_or(NOT_READY)
        };
        let (from, to) = (time(from)?, time(to)?);
        *millis = (to as i64 - from as i64) as f32 / 1000.0;
    }
}
