//! The worker's answer to each call.

use std::os::fd::OwnedFd;

use hotbay_plugin_api::{ErrorKind, Health, HealthReport, Scalar};

use super::Worker;
use super::link::{Answer, no_descriptor};
use super::process::flush_output;
use crate::backend::command::Command;
use crate::backend::handles::{
    BufferHandle, DeviceHandle, Handle, KernelHandle, Place, StreamHandle,
};
use crate::backend::isolation::pages::no_memory;
use crate::backend::isolation::wire::entry::{Decoder, Entry};
use crate::backend::isolation::wire::frame::Attachment;
use crate::backend::isolation::wire::lane::Lane;
use crate::backend::isolation::wire::message::Request;
use crate::error::{Result, SentError};
use crate::time_limit::Cancel;

fn descriptor(attachment: Attachment) -> Result<OwnedFd> {
    attachment.descriptor.ok_or_else(|| no_memory("memory could not be shared", &no_descriptor()))
}

impl Worker {
    pub(super) fn answer(
        &self,
        request: Request,
        with: Attachment,
        flag: &Cancel,
    ) -> Result<Answer> {
        let (local, memory, streams) = (&self.local, &self.memory, &self.streams);
        let mut answer = Answer::default();
        match request {
            Request::Load(_) => unreachable!("a worker loads one plugin"),
            Request::Initialize(config) => {
                let warnings = [local.initialize(&config, flag)?, self.warnings.clone()].concat();
                answer = Answer::of(Vec::from_iter(warnings.into_iter().map(SentError::from)));
            }
            Request::Start => local.start(flag).and_then(|()| self.commit_adopted(true))?,
            Request::Stop => self.stop(flag)?,
            Request::Reconfigure(config) => local.reconfigure(&config)?,
            Request::Destroy => {
                let emptied = self.empty(flag);
                let ended = local.end().error.map_or(Ok(()), Err);
                flush_output();
                emptied.and(ended)?;
            }

            Request::Devices => answer = Answer::of(local.devices()?),
            Request::Health(device) => answer = Answer::of(self.health(device)?),
            Request::Metrics => {
                self.release_adopted_if_quiet()?;
                answer = Answer::of(local.metrics()?);
            }
            Request::FreeMemory(device) => answer = Answer::of(local.free_memory(device)?),
            Request::PoolLimit(device) => answer = Answer::of(local.pool_limit(device)?),
            Request::TrimPool(device) => local.trim_pool(device)?,
            Request::Supports(device, words) => answer = Answer::of(self.supports(device, &words)),

            Request::FindWay(device, kind) => answer = Answer::of(self.find_way(device, kind)?),
            Request::CreateBlock(device, size) => {
                answer.attachment.descriptor = Some(local.create_block(device, size as u64)?);
            }
            Request::Map { block, size, device } => {
                memory.map(local, (block, size), device, descriptor(with)?)?;
            }
            Request::MapReadOnly { block, size } => {
                memory.map_read_only(block, size, descriptor(with)?)?
            }
            Request::Unmap(block) => memory.unmap(local, block)?,
            Request::Protect { is_writable } => memory.protect_all(local, is_writable)?,
            Request::Populate(block, ranges) => memory.populate(block, &ranges),
            Request::Freeze(ranges) => {
                for (block, range) in ranges {
                    memory.prepare(
                        memory.address_of(block) + range.start as u64,
                        range.len(),
                        true,
                    )?;
                }
            }
            Request::Place(placements) => self.place(&placements)?,
            Request::Alloc { buffer, shape, zeroed } => self.alloc(buffer, shape, zeroed)?,
            Request::Zero(buffer) => {
                let (count, value) = (memory.buffer(buffer).size, Scalar::new(0_u8));
                self.transfer(Place { buffer: BufferHandle(buffer), offset: 0 }, |stream, to| {
                    local.submit::<_, KernelHandle>(stream, &Command::Fill { to, value, count })
                })?;
            }
            Request::Free(buffers) => self.free(buffers)?,
            Request::Upload(to) => {
                self.transfer(to, |stream, to| local.upload(stream, &with.bytes, to))?;
            }
            Request::Download(from, len) => {
                let bytes = &mut answer.attachment.bytes;
                *bytes = vec![0; len];
                self.transfer(from, |stream, from| local.download(stream, from, bytes))?;
            }

            Request::Compile { kernel, device, mut source } => {
                source.code = with.bytes;
                let handle = local.compile(device, &source)?;
                self.kernels.write().insert(kernel, handle);
            }
            Request::DestroyKernel(kernel) => self.destroy_kernel(kernel)?,
            Request::CreateStream(number, device) => {
                let lane = Lane::open(descriptor(with)?)
                    .map_err(|error| no_memory("the worker could not map memory", &error))?;
                streams.add(number, local.create_stream(device)?, lane);
            }
            Request::DestroyStream(number) => streams.destroy(local, number)?,
            Request::Elapsed(from, to) => {
                let (from, to) = (streams.timed(from)?, streams.timed(to)?);
                answer = Answer::of(local.elapsed(from.handle, to.handle)?.as_nanos() as u64);
            }

            Request::Prepare(plan, terms) => self.prepare(plan, &terms)?,
            Request::Run(plan, call) => self.run_plan(plan, call)?,
            Request::Release(plan) => self.release(plan)?,
        }
        Ok(answer)
    }

    /// The host decides whether a lost device is worth a new worker.
    fn health(&self, device: DeviceHandle) -> Result<HealthReport> {
        match self.local.health(device) {
            Err(error) if error.kind() == ErrorKind::DeviceLost => {
                Ok(HealthReport::new(Health::Critical, error.message()))
            }
            other => other,
        }
    }

    fn supports(&self, device: DeviceHandle, words: &[u64]) -> bool {
        let decoder = Decoder { words, buffer: |_| Some(BufferHandle(0)), kernel: |_| None };
        match decoder.entry(&mut Vec::new()) {
            Some(Entry::Command { command: Command::Op(op), .. }) => {
                self.local.supports_op(device, op)
            }
            _ => false,
        }
    }

    /// Calls `work` with an idle stream, and with the backend's handle in place of the host's number.
    fn transfer(
        &self,
        place: Place,
        work: impl FnOnce(StreamHandle, Place) -> Result<()>,
    ) -> Result<()> {
        let (buffer, _working) = (self.memory.buffer(place.buffer.0), self.quiet.work());
        let place = Place { buffer: buffer.handle, ..place };
        self.streams.on_spare(&self.local, buffer.device, |stream| work(stream, place))
    }

    fn destroy_kernel(&self, number: u64) -> Result<()> {
        let kernel = self.kernels.write().remove(&number);
        kernel.map_or(Ok(()), |kernel| self.local.destroy(Handle::Kernel(kernel)))
    }

    fn stop(&self, flag: &Cancel) -> Result<()> {
        let readied = self.streams.destroy_spares(&self.local).and(self.commit_adopted(false));
        readied.and(self.local.stop(flag))
    }

    /// Destroys every handle, as the ABI demands before the instance is destroyed.
    fn empty(&self, flag: &Cancel) -> Result<()> {
        self.streams.destroy_all(&self.local)?;
        self.release_all()?;
        let kernels: Vec<_> = self.kernels.read().keys().copied().collect();
        kernels.into_iter().try_for_each(|kernel| self.destroy_kernel(kernel))?;
        let count = self.memory.buffers.read().len() as u64;
        self.free(0..count)?;
        self.memory.unmap_all(&self.local)?;
        self.stop(flag)
    }
}
