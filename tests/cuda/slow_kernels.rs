//! What makes the kernels fast must be there in the machine code that an H100 would run.

mod needs_nvidia {
    use std::process::Command;

    use hotbay::KernelSource;
    use hotbay_plugin_api::{DataType, Reduction, Role};
    use serde_json::json;

    use crate::rig::{Rig, assemble, compile, installed, shipped_ptx};

    /// The opcodes of one kernel, with their modifiers.
    struct Code {
        name: String,
        opcodes: Vec<String>,
    }

    impl Code {
        /// Each kernel of a cubin.
        fn all_in(cubin: &[u8]) -> Vec<Self> {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, cubin).unwrap();
            let mut nvdisasm = Command::new(installed("HOTBAY_TEST_NVDISASM"));
            let output = nvdisasm.arg("--print-code").arg(file.path()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            // An instruction's line has its address in a comment, and perhaps a predicate.
            let opcode = |line: &str| {
                let mut words = line.split_once("*/")?.1.split_whitespace();
                words.find(|word| !word.starts_with('@')).map(str::to_owned)
            };
            let text = String::from_utf8(output.stdout).unwrap();
            let kernels = text.split("\n.text.").skip(1).map(|kernel| Self {
                name: kernel.split(':').next().unwrap().to_owned(),
                opcodes: kernel.lines().filter_map(opcode).collect(),
            });
            kernels.collect()
        }

        /// How many instructions have all the parts of `pattern`, such as `LDG.128`.
        fn count(&self, pattern: &str) -> usize {
            let has = |opcode: &str, part| opcode.split('.').any(|own| own == part);
            self.opcodes.iter().filter(|it| pattern.split('.').all(|part| has(it, part))).count()
        }

        /// The most loads of 16 bytes with no branch between them, which can be under way together.
        fn loads_at_once(&self) -> usize {
            let runs = self.opcodes.split(|opcode| opcode.starts_with("BRA"));
            let is_wide = |it: &&String| it.starts_with("LDG") && it.contains(".128");
            runs.map(|run| run.iter().filter(is_wide).count()).max().unwrap()
        }

        /// No kernel may use local memory, or call a routine, as a 64-bit division does.
        #[track_caller]
        fn assert_has(&self, wanted: &[(&str, usize)], what: &str) {
            let name = &self.name;
            for &(pattern, least) in wanted {
                assert!(self.count(pattern) >= least, "{name} of {what} lacks {pattern}");
            }
            for pattern in ["LDL", "STL", "CALL"] {
                assert_eq!(self.count(pattern), 0, "{name} of {what} has {pattern}");
            }
        }
    }

    /// The instruction that rounds to this type, or else one that every kernel has.
    fn rounding(data_type: DataType) -> (&'static str, usize) {
        match data_type {
            DataType::F16 => ("F16.F32", 1),
            DataType::Bf16 => ("BF16.F32", 1),
            _ => ("EXIT", 1),
        }
    }

    #[test]
    #[ignore = "needs ptxas and nvdisasm; .ci/cuda installs them"]
    fn built_in_ops_move_16_bytes_at_a_time_and_reduce_by_shuffles() {
        for &data_type in DataType::ALL {
            let file = if data_type == DataType::Bf16 { "bf16_sm80" } else { data_type.name() };
            let kernels = Code::all_in(&assemble(&shipped_ptx(file), 90));
            let kernel = |name| kernels.iter().find(|it| it.name == name).unwrap();
            for name in ["hb_add", "hb_mul", "hb_axpy"] {
                kernel(name)
                    .assert_has(&[("LDG.128", 2), ("STG.128", 1), rounding(data_type)], file);
            }
            for name in ["hb_sum", "hb_max"] {
                kernel(name).assert_has(&[("LDG.128", 2), ("SHFL", 5)], file);
                assert!(kernel(name).loads_at_once() >= 2, "{name} of {file}");
            }
        }
    }

    #[test]
    #[ignore = "needs NVRTC and nvdisasm; .ci/cuda installs them"]
    fn portable_kernels_do_so_too_and_find_their_rows_without_dividing() {
        let rig = Rig::simulated(json!({}));
        let hosted = rig.start(json!({"use_nvrtc": true, "cache_dir": "kernels"}));
        let code = |source: KernelSource| {
            std::fs::remove_dir_all(rig.path("kernels/cuda")).unwrap();
            compile(&hosted.stream(), &source).unwrap();
            Code::all_in(&rig.cached_kernels("kernels")[0]).remove(0)
        };
        for data_type in [DataType::U8, DataType::F16, DataType::Bf16, DataType::F32, DataType::F64]
        {
            let with_inputs = |source: KernelSource| {
                source.param("x", data_type, Role::Input).param("y", data_type, Role::Input)
            };
            let map = with_inputs(KernelSource::map("out = row < col ? x : x * y"));
            code(map.param("out", data_type, Role::Output)).assert_has(
                &[("LDG.128", 2), ("STG.128", 1), rounding(data_type)],
                data_type.name(),
            );
            let dot = with_inputs(KernelSource::reduce(Reduction::Sum, "out = x * y"));
            code(dot.output::<f32>("out"))
                .assert_has(&[("LDG.128", 4), ("SHFL", 5)], data_type.name());
        }
        let dividing = code(KernelSource::map("out = i / cols").output::<i64>("out"));
        assert!(dividing.count("CALL") > 0, "a division no longer shows as a call");
    }
}
