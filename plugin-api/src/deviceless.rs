//! An [`OpPlugin`] as the [`Backend`] with no devices that the ABI takes it for.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use crate::{
    AllocRequest, Backend, Call, Cancel, DeviceFacts, Devices, Error, HealthReport, Interfaces,
    Memory, NamedOps, OpPlugin, PlanRequest, Progress, Result, Span, Streams,
};

/// What [`export_ops!`](crate::export_ops) exports.
#[derive(Debug)]
pub struct Deviceless<P>(P);

fn no_devices() -> Error {
    Error::unsupported("an op plugin has no devices")
}

impl<P: OpPlugin> Backend for Deviceless<P> {
    const MANIFEST: &'static str = P::MANIFEST;
    const INTERFACES: Interfaces<Self> = Interfaces::new().named_ops();
    const CAN_UNLOAD: bool = P::CAN_UNLOAD;
    type Config = P::Config;

    fn initialize(config: P::Config, _: &Cancel) -> Result<Self> {
        P::initialize(config).map(Self)
    }

    fn health(&self, _: u32) -> Result<HealthReport> {
        self.0.health()
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        self.0.metrics()
    }
}

impl<P: OpPlugin> NamedOps for Deviceless<P> {
    type Plan = P::Plan;

    fn prepare(&self, request: &PlanRequest<'_>) -> Result<P::Plan> {
        self.0.prepare(request)
    }

    #[inline]
    fn workspace(&self, plan: &P::Plan, call: &Call<'_>) -> Result<usize> {
        self.0.workspace(plan, call)
    }

    #[inline]
    fn call(&self, plan: &P::Plan, call: &Call<'_>) -> Result<()> {
        self.0.call(plan, call)
    }
}

impl<P: OpPlugin> Devices for Deviceless<P> {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        Ok(Vec::new())
    }
}

// No stream, event or buffer can exist, so the methods that take one have nothing to do.

impl<P: OpPlugin> Streams for Deviceless<P> {
    type Stream = Infallible;
    type Event = Infallible;

    fn create_stream(&self, _: u32) -> Result<Infallible> {
        Err(no_devices())
    }

    fn wait_stream(&self, stream: &mut Infallible, _: Duration) -> Result<Progress> {
        match *stream {}
    }

    fn record(&self, stream: &mut Infallible) -> Result<Infallible> {
        match *stream {}
    }

    fn order_after(&self, stream: &mut Infallible, _: &Infallible) -> Result<()> {
        match *stream {}
    }

    fn wait_event(&self, event: &Infallible, _: Duration) -> Result<Progress> {
        match *event {}
    }
}

type Nowhere<'a> = Span<'a, Infallible>;

impl<P: OpPlugin> Memory for Deviceless<P> {
    type Buffer = Infallible;

    fn alloc(&self, _: AllocRequest) -> Result<Infallible> {
        Err(no_devices())
    }

    fn upload(&self, stream: &mut Infallible, _: &[u8], _: Nowhere) -> Result<()> {
        match *stream {}
    }

    fn download(&self, stream: &mut Infallible, _: Nowhere, _: &mut [u8]) -> Result<()> {
        match *stream {}
    }

    fn copy(&self, stream: &mut Infallible, _: Nowhere, _: Nowhere, _: usize) -> Result<()> {
        match *stream {}
    }

    fn fill(&self, stream: &mut Infallible, _: Nowhere, _: &[u8], _: usize) -> Result<()> {
        match *stream {}
    }
}
