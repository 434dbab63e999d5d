//! Nothing links NVIDIA's libraries, so only their headers can show a wrong declaration.

mod needs_nvidia {
    use std::process::Command;

    use crate::rig::installed;

    const FORWARDERS: &str = include_str!("../../plugins/cuda-backend/src/driver/forwarders.rs");
    const NVRTC: &str = include_str!("../../plugins/cuda-backend/src/toolkit/nvrtc.rs");
    const CUBLAS: &str = include_str!("../../plugins/cuda-backend/src/toolkit/cublas.rs");

    fn c_type(rust: &str) -> String {
        match rust.split_once(' ') {
            Some(("*mut", target)) => format!("{} *", c_type(target)),
            Some(("*const", target)) => format!("{} const *", c_type(target)),
            _ => match rust {
                "c_uchar" => "unsigned char",
                "c_ushort" => "unsigned short",
                "c_uint" => "unsigned int",
                "c_ulonglong" => "unsigned long long",
                "c_longlong" => "long long",
                "usize" => "size_t",
                "f32" => "float",
                _ => rust.trim_start_matches("c_"),
            }
            .to_owned(),
        }
    }

    /// C that compiles only if each function, alias and constant in `source` is as NVIDIA's.
    fn assertions(source: &str, status: &str) -> String {
        let holds = |name: &str, test: String| format!("_Static_assert({test}, \"{name}\");\n");
        let table = source.split_once("\nforward! {").or(source.split_once("\nfunctions! {"));
        let (table, _) = table.unwrap().1.split_once("\n}").unwrap();
        let mut text = "#define TEXT(x) #x\n#define EXPANDED(x) TEXT(x)\n".to_owned();
        for function in table.split("fn ").skip(1) {
            let (name, params) = function.split_once(')').unwrap().0.split_once('(').unwrap();
            let params = params.split(',').filter_map(|param| param.split_once(": "));
            let params = params.map(|(_, rust)| c_type(rust.trim())).collect::<Vec<_>>().join(", ");
            let same =
                format!("__builtin_types_compatible_p(__typeof__({name}), {status}({params}))");
            // The header defines a name that it has replaced as a macro for the new one.
            let current = format!("!__builtin_strcmp(EXPANDED({name}), \"{name}\")");
            text += &holds(name, format!("{same} && {current}"));
        }
        for line in source.lines().filter(|line| line.starts_with(['t', 'c'])) {
            match line.trim_end_matches(';').split([' ', ':']).collect::<Vec<_>>()[..] {
                ["const", name, "", "c_int", "=", value] => {
                    text += &holds(name, format!("{name} == {value}"));
                }
                ["type", name, "=", "c_int"] => {
                    text += &holds(name, format!("sizeof({name}) == sizeof(int)"));
                }
                _ => {}
            }
        }
        text
    }

    /// The compiler's complaints.
    fn compare(header: &str, source: &str, status: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("signatures.c");
        let checks = assertions(source, status);
        std::fs::write(&file, format!("#include <cuda.h>\n#include <{header}>\n{checks}")).unwrap();
        // cuBLAS's header includes this one, from another package, and C uses nothing in it.
        std::fs::create_dir(dir.path().join("nv")).unwrap();
        std::fs::write(dir.path().join("nv/target"), "").unwrap();
        let mut cc = Command::new("cc");
        cc.arg("-I").arg(dir.path());
        cc.args(["-fsyntax-only", "-w"]).arg(file).env("CPATH", installed("HOTBAY_TEST_INCLUDE"));
        let output = cc.output().unwrap();
        let complaints = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.success(), complaints.is_empty());
        complaints
    }

    #[test]
    #[ignore = "needs NVIDIA's headers; .ci/cuda installs them"]
    fn every_declaration_is_as_in_nvidias_headers() {
        for (header, source, status, right, wrong) in [
            ("cuda.h", FORWARDERS, "CUresult", "size: usize", "size: c_uint"),
            ("cuda.h", FORWARDERS, "CUresult", "cuMemAlloc_v2", "cuMemAlloc"),
            ("nvrtc.h", NVRTC, "nvrtcResult", "*mut usize", "*mut c_int"),
            ("cublas_v2.h", CUBLAS, "cublasStatus_t", "stride_c: c_longlong", "stride_c: c_int"),
            ("cublas_v2.h", CUBLAS, "cublasStatus_t", "c_int = 68", "c_int = 77"),
        ] {
            assert_eq!(compare(header, source, status), "");
            assert_ne!(compare(header, &source.replace(right, wrong), status), "", "{wrong}");
        }
    }

    #[test]
    #[ignore = "needs NVIDIA's driver; .ci/cuda installs it"]
    fn nvidias_driver_has_every_forwarded_function() {
        // SAFETY: it is NVIDIA's library, which is never unloaded.
        let driver = unsafe { libloading::Library::new(installed("HOTBAY_TEST_DRIVER")) }.unwrap();
        let driver = std::mem::ManuallyDrop::new(driver);
        let names =
            FORWARDERS.lines().filter_map(|line| line.strip_prefix("    fn ")?.split_once('('));
        let names: Vec<_> = names.map(|(name, _)| name).collect();
        assert!(names.contains(&"cuInit") && names.contains(&"cuLaunchKernel"));
        for name in names {
            // SAFETY: the symbol is taken as a bare address.
            assert!(unsafe { driver.get::<*const ()>(name.as_bytes()) }.is_ok(), "{name}");
        }
    }
}
