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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::glue::boundary::take;
    use crate::portable::{Dialect, Packer, slots};
    use crate::{DataType, Language, Scalar, Span};

    #[test]
    fn only_a_portable_kernel_gets_a_tables_length() {
        let buffer = into_handle(1000_u64);
        let data_type = DataType::U32.code();
        let range = |offset, len| abi::Argument {
            data_type,
            data: abi::BufferRef { buffer, offset },
            len,
            ..abi::Argument::default()
        };
        let scalar = Scalar::new(7_u32).bits();
        let scalar = abi::Argument { data_type, scalar, ..abi::Argument::default() };
        let raw = [range(4, 30), scalar, range(8, 50)];
        let pack = |source: &KernelSource| {
            // SAFETY: the one buffer is a live handle of a `u64`.
            let args = unsafe { Args::new(&raw) }.unwrap();
            let pointer = |start: Span<'_, u64>| [start.buffer + start.offset as u64];
            Packer::new(source).pack(args, Scalar::bits, pointer)
        };
        let with_params =
            |source: KernelSource| source.table::<u32>("t").scalar::<u32>("s").output::<u32>("out");

        let portable = with_params(KernelSource::map(""));
        assert_eq!(pack(&portable), [1004, 30, 7, 1008]);
        assert_eq!(pack(&portable).len(), slots(&portable, Dialect::C).len());
        let native = with_params(KernelSource::native(Language::PTX, "entry", ""));
        assert_eq!(pack(&native), [1004, 7, 1008]);
        // SAFETY: this is the handle's last use.
        unsafe { take::<u64>(buffer) }.unwrap();
    }
}
