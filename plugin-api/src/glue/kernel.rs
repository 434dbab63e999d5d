//! `hotbay.kernel/1`, from [`Kernels`].

use super::boundary::{
    destroy, exclusive, into_handle, null, ordinal, shared, slice, store, unknown, with_backend,
};
use super::device::entries;
use crate::abi::{self, Bytes, ErrorSink, Instance, Status};
use crate::{Args, KernelSource, Kernels, Launch};

pub(super) const fn table<B: Kernels>() -> abi::KernelTable {
    abi::KernelTable { compile: compile::<B>, launch: launch::<B>, destroy: destroy::<B::Kernel> }
}

entries! {
    Kernels;

    fn compile(backend, device: abi::Device, signature: Bytes, code: Bytes, out: *mut abi::Kernel) {
        let mut source: KernelSource = serde_json::from_slice(signature.as_slice())
            .map_err(|error| unknown(&format!("sort of signature ({error})")))?;
        source.code = code.as_slice().to_vec();
        store(out, || backend.compile(ordinal(device)?, &source).map(into_handle))
    }

    fn launch(
        backend,
        stream: abi::Stream,
        kernel: abi::Kernel,
        launch: *const abi::Launch,
        arguments: *const abi::Argument,
        count: u64
    ) {
        let raw = launch.as_ref().ok_or_else(null)?;
        if raw.flags != 0 {
            return Err(unknown("launch flag"));
        }
        let launch = Launch {
            rows: raw.rows as usize,
            cols: raw.cols as usize,
            grid: raw.grid,
            block: raw.block,
            shared_bytes: raw.shared_bytes as usize,
        };
        let args = Args::new(slice(arguments, count)).ok_or_else(|| unknown("data type"))?;
        backend.launch(exclusive(stream)?, shared(kernel)?, &launch, args)
    }
}
