//! One machine for one test: a folder with the plugin, a config and a driver of its own.

mod hosted;
mod inputs;

use std::ffi::{CStr, c_char};
use std::fs;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::process::Command;

use hotbay_test_support::{Ran, built_library, hotbay_path, is_isolated_run};
use libloading::Library;
use serde_json::{Value, json};

pub use hosted::Hosted;
pub use inputs::{REVERSE, WILD_ADD, assemble, compile, installed, reverse, shipped_ptx};

/// The simulated driver's file. NVRTC 13 would take a `libcuda.so.1` for NVIDIA's, and call into it.
const SIMULATED: &str = "libsimulated.so";

/// So that no reader sees half of it.
fn replace(path: &Path, bytes: impl AsRef<[u8]>) {
    let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
    fs::write(&draft, bytes).unwrap();
    draft.persist(path).unwrap();
}

/// When dropped, it fails the test if the simulated driver was misused or anything leaked.
pub struct Rig {
    dir: PathBuf,
    _owner: Option<tempfile::TempDir>,
    /// The plugin opens the same file, and so shares its state. It is never unloaded.
    driver: ManuallyDrop<Library>,
    is_real: bool,
    may_leak: bool,
    host_settings: Value,
}

impl Rig {
    /// A simulated machine. `tests/cuda-driver/src/script.rs` has the script's keys.
    pub fn simulated(script: Value) -> Self {
        Self::new(Some((fs::read(built_library("hotbay_simulated_cuda")).unwrap(), script)))
    }

    /// A simulated machine whose driver lacks a function.
    pub fn simulated_without(function: &str) -> Self {
        let mut driver = fs::read(built_library("hotbay_simulated_cuda")).unwrap();
        while let Some(at) = driver.windows(function.len()).position(|at| at == function.as_bytes())
        {
            driver[at] = b'x';
        }
        Self::new(Some((driver, json!({}))))
    }

    /// The real machine under `scripts/gpu-check`, and otherwise a simulated one.
    pub fn any() -> Self {
        Self::any_with(json!({}))
    }

    pub fn any_with(script: Value) -> Self {
        let is_real = std::env::var_os("HOTBAY_TEST_GPU").is_some();
        if is_real { Self::new(None) } else { Self::simulated(script) }
    }

    fn new(simulation: Option<(Vec<u8>, Value)>) -> Self {
        let owner = tempfile::tempdir().unwrap();
        let dir = owner.path().to_owned();
        fs::create_dir(dir.join("plugins")).unwrap();
        if let Some((driver, script)) = simulation {
            fs::write(dir.join(SIMULATED), driver).unwrap();
            fs::write(dir.join(format!("{SIMULATED}.json")), script.to_string()).unwrap();
        }
        let mut rig = Self::at(dir);
        rig._owner = Some(owner);
        rig.deploy();
        rig
    }

    fn at(dir: PathBuf) -> Self {
        let own = Some(dir.join(SIMULATED)).filter(|file| file.exists());
        // SAFETY: it is the simulated driver, or NVIDIA's.
        let driver = unsafe { Library::new(own.as_deref().unwrap_or("libcuda.so.1".as_ref())) };
        let (driver, host_settings) = (ManuallyDrop::new(driver.unwrap()), json!({}));
        Self { dir, _owner: None, driver, is_real: own.is_none(), may_leak: false, host_settings }
    }

    /// Runs the calling test again in a process where [`inherited`](Self::inherited) is this rig.
    pub fn this_test_in_a_child(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        command.env("HOTBAY_TEST_RIG", &self.dir);
        command
    }

    pub fn inherited() -> Option<Self> {
        std::env::var_os("HOTBAY_TEST_RIG").map(|dir| Self::at(dir.into()))
    }

    /// A lost context keeps what it held.
    pub fn expecting_leaks(mut self) -> Self {
        self.may_leak = true;
        self
    }

    pub fn with_host_settings(mut self, settings: Value) -> Self {
        self.host_settings = settings;
        self
    }

    pub fn is_real(&self) -> bool {
        self.is_real
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn driver_path(&self) -> PathBuf {
        self.path(SIMULATED)
    }

    fn beside_driver(&self, extension: &str) -> PathBuf {
        self.path(&format!("{SIMULATED}.{extension}"))
    }

    /// Puts the plugin in its folder, with a hash that it has not had before.
    pub fn deploy(&self) {
        let file = self.path("plugins/libhotbay_cuda.so");
        let mut bytes =
            fs::read(&file).or_else(|_| fs::read(built_library("hotbay_cuda"))).unwrap();
        bytes.push(0);
        replace(&file, bytes);
    }

    /// Deploys a build in whose kernels each `from` has become `to`, which is as long.
    pub fn deploy_with(&self, (from, to): (&str, &str)) {
        let mut bytes = fs::read(built_library("hotbay_cuda")).unwrap();
        let places: Vec<_> = (0..bytes.len())
            .filter(|&at| bytes[at] == b'[' && bytes[at..].starts_with(from.as_bytes()))
            .collect();
        assert!(!places.is_empty(), "no kernel has {from}");
        places.into_iter().for_each(|at| bytes[at..at + from.len()].copy_from_slice(to.as_bytes()));
        replace(&self.path("plugins/libhotbay_cuda.so"), bytes);
    }

    /// For a test in which a spoilt kernel has run.
    pub fn forgive_misuse(&self) {
        let _ = fs::remove_file(self.beside_driver("log"));
    }

    /// Changes some of the host's own keys in the config file.
    pub fn configure_host(&self, keys: Value) {
        let mut config: Value =
            serde_json::from_slice(&fs::read(self.path("config.json")).unwrap()).unwrap();
        config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        replace(&self.path("config.json"), config.to_string());
    }

    /// Writes the config file. `cuda` overrides the plugin's settings for tests, which leave NVRTC
    /// and cuBLAS off, and a null removes one.
    pub fn configure(&self, cuda: Value) {
        let merged = |mut base: Value, more: &Value| {
            let keys = base.as_object_mut().unwrap();
            keys.extend(more.as_object().unwrap().clone());
            keys.retain(|_, value| !value.is_null());
            base
        };
        let simulated = (!self.is_real).then(|| self.driver_path());
        let named =
            |variable| std::env::var_os(variable).map(|file| std::path::absolute(file).unwrap());
        let plugin = json!({
            "driver_library": simulated,
            "python_environment": named("HOTBAY_TEST_PYTHON"),
            "use_nvrtc": false,
            "nvrtc_library": named("HOTBAY_TEST_NVRTC"),
            "use_cublas": false,
            "cublas_library": simulated.or(named("HOTBAY_TEST_CUBLAS")),
            "cache_dir": "cache",
        });
        // Health is checked when a test asks, and otherwise leaves the counts alone.
        let host = json!({
            "plugin_dirs": ["plugins"],
            "staging_dir": "staging",
            "cache_dir": "cache",
            "state_dir": "state",
            // The simulator is slow, so only the tests of the cases run them.
            "trial_seconds": 0,
            "retry_seconds": 0.05,
            "timeout_seconds": 120,
            "health_seconds": 1000,
            "isolation": is_isolated_run().then_some("process"),
            "plugins": {
                "cpu": {"config": {"cache_dir": "cache"}},
                "cuda": {"config": merged(plugin, &cuda)},
            },
        });
        replace(&self.path("config.json"), merged(host, &self.host_settings).to_string());
    }

    /// Starts a host in this process.
    pub fn start(&self, cuda: Value) -> Hosted<'_> {
        self.configure(cuda);
        Hosted::start(self)
    }

    /// The `hotbay` command, with JSON output.
    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(hotbay_path());
        command.args(args.split(' ')).args(["--json", "--config"]).arg(self.path("config.json"));
        command.env_remove("HOTBAY_PLUGINS");
        if !self.is_real {
            for variable in ["CUDA_VISIBLE_DEVICES", "VIRTUAL_ENV", "CONDA_PREFIX"] {
                command.env_remove(variable);
            }
        }
        command
    }

    /// Whether the command succeeded, and its events.
    pub fn events(&self, mut command: Command) -> (bool, Vec<Value>) {
        let ran = Ran::of(&mut command);
        eprint!("{}", ran.stderr);
        (ran.code == Some(0), ran.events())
    }

    /// How many copies of the plugin this rig's hosts have mapped.
    pub fn mapped_plugins(&self) -> usize {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let staging = self.path("staging").display().to_string();
        maps.lines().filter(|line| line.contains(" r-xp ") && line.contains(&staging)).count()
    }

    /// A function of the driver, as the pointer type `F`.
    pub fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: the driver stays loaded, and whoever calls the function vouches for its type.
        *unsafe { self.driver.get(name.as_bytes()) }.unwrap()
    }

    pub fn current_context(&self) -> usize {
        let get: unsafe extern "C" fn(*mut usize) -> i32 = self.function("cuCtxGetCurrent");
        let mut context = 0;
        // SAFETY: that is the function's signature.
        assert_eq!(unsafe { get(&mut context) }, 0);
        context
    }

    /// Gives the simulated driver a new script. Once started, it keeps its devices.
    pub fn script(&self, script: Value) {
        self.script_other_processes(script);
        self.function::<extern "C" fn()>("simulated_reload")();
    }

    /// [`script`](Self::script), only for processes that start from now on, such as a trial's.
    pub fn script_other_processes(&self, script: Value) {
        replace(&self.beside_driver("json"), script.to_string());
    }

    /// What the simulated driver has seen in this process.
    pub fn report(&self) -> Value {
        let text = self.function::<extern "C" fn() -> *mut c_char>("simulated_report")();
        // SAFETY: it is a C string that is ours to free.
        unsafe {
            let report = serde_json::from_slice(CStr::from_ptr(text).to_bytes()).unwrap();
            libc::free(text.cast());
            report
        }
    }

    /// The code of each kernel that NVRTC has compiled into the cache folder `cache`.
    pub fn cached_kernels(&self, cache: &str) -> Vec<Vec<u8>> {
        let files = self.path(cache).join("cuda").read_dir().unwrap();
        // An entry is the kernel's name, a NUL, the code and 32 bytes of checksum.
        let code = |entry: Vec<u8>| {
            entry[entry.iter().position(|&byte| byte == 0).unwrap() + 1..entry.len() - 32].to_vec()
        };
        files.map(|file| code(fs::read(file.unwrap().path()).unwrap())).collect()
    }

    pub fn calls(&self, function: &str) -> u64 {
        self.report()["calls"][function].as_u64().unwrap_or(0)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let misuse = fs::read_to_string(self.beside_driver("log")).unwrap_or_default();
        if self.is_real || std::thread::panicking() {
            return eprint!("{misuse}");
        }
        assert_eq!(misuse, "", "the driver was misused");
        let report = self.report();
        let references = report["references"].as_array().unwrap();
        assert!(references.iter().all(|count| count.as_u64() <= Some(1)), "{references:?}");
        let alive = &report["alive"];
        let is_clean = alive.as_object().unwrap().values().all(|count| count == 0);
        assert!(is_clean || self.may_leak, "leaked: {alive}");
    }
}
