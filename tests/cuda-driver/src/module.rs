//! Modules, their kernels and launches. Only PTX runs, also from inside a cubin.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use crate::device::{MAX_BLOCK, MAX_GRID, MAX_THREADS, SHARED_BYTES, SHARED_BYTES_ON_REQUEST};
use crate::ptx::{self, Kernel, Launch};
use crate::state::{Code, INVALID_VALUE, OUT_OF_MEMORY, State, misuse, require};
use crate::{cubin, entries};

const NOT_FOUND: Code = 500;
const NOT_SUPPORTED: Code = 801;

pub(crate) enum Module {
    Ptx(Vec<Arc<Kernel>>),
    /// The names of its kernels, and why they cannot run.
    MachineCode(Vec<String>, String),
}

pub(crate) struct Function {
    module: u64,
    /// Or why it cannot run.
    kernel: Result<Arc<Kernel>, String>,
    dynamic_shared_bytes: usize,
}

impl Function {
    fn static_shared_bytes(&self) -> usize {
        self.kernel.as_ref().map_or(0, |kernel| kernel.shared_bytes)
    }

    fn max_threads(&self) -> u32 {
        self.kernel.as_ref().ok().and_then(|kernel| kernel.max_threads).unwrap_or(MAX_THREADS)
    }
}

/// # Safety
///
/// `image` must be a C string or a whole cubin.
unsafe fn load(state: &State, device: usize, image: *const u8) -> Result<Module, (Code, String)> {
    let model = &state.devices[device].model;
    let own = 10 * model.major + model.minor;
    // SAFETY: the caller's promise. An ELF header holds a NUL.
    let text = unsafe { CStr::from_ptr(image.cast()) }.to_bytes();
    if text.starts_with(b"\x7fELF") {
        // SAFETY: the caller's promise.
        let cubin = unsafe { cubin::read(image) };
        if cubin.arch / 10 != model.major || cubin.arch > own {
            return Err((209, String::new()));
        }
        let ptx = cubin.ptx.ok_or_else(|| "it holds no PTX".to_owned());
        return Ok(match ptx.and_then(|text| ptx::parse(&text)) {
            Ok(module) => Module::Ptx(module.kernels.into_iter().map(Arc::new).collect()),
            Err(why) => Module::MachineCode(cubin.kernels, why),
        });
    }
    let module = ptx::parse(&String::from_utf8_lossy(text)).map_err(|log| (218, log))?;
    // PTX 8.1 came with CUDA 12.1, and so on.
    let (major, minor) = module.version;
    if 1000 * (major + 4) + 10 * minor > state.script.driver_version {
        return Err((222, format!("Unsupported .version {major}.{minor}")));
    }
    if module.target > own {
        return Err((218, format!("sm_{} is higher than sm_{own}", module.target)));
    }
    Ok(Module::Ptx(module.kernels.into_iter().map(Arc::new).collect()))
}

entries! {
    fn cuModuleLoadDataEx(
        state in device,
        module: *mut u64,
        image: *const u8,
        count: u32,
        options: *const i32,
        values: *mut usize
    ) {
        let options = std::slice::from_raw_parts(options, count as usize);
        require(options == [5, 6], "only the options of the error log are simulated")?;
        state.has_headroom(device).then_some(()).ok_or(OUT_OF_MEMORY)?;
        let loaded = load(state, device, image).map_err(|(code, log)| {
            let len = log.len().min(*values.add(1) - 1);
            let to = std::ptr::with_exposed_provenance_mut::<u8>(*values);
            to.copy_from(log.as_ptr(), len);
            *to.add(len) = 0;
            code
        })?;
        *module = state.modules.add(device, loaded);
    }

    fn cuModuleUnload(state in device, module: u64) {
        let unloaded = state.modules.remove(device, module)?;
        state.functions.all.retain(|_, (_, function)| function.module != module);
        if let Module::Ptx(kernels) = unloaded {
            let idle = kernels.iter().all(|kernel| Arc::strong_count(kernel) == 1);
            require(idle, "a module was unloaded with a launch queued")?;
        }
    }

    fn cuModuleGetFunction(state in device, found: *mut u64, module: u64, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let kernel = match state.modules.get(device, module)? {
            Module::Ptx(kernels) => {
                Ok(kernels.iter().find(|kernel| kernel.name == name).ok_or(NOT_FOUND)?.clone())
            }
            Module::MachineCode(kernels, why) => {
                kernels.iter().find(|kernel| **kernel == name).ok_or(NOT_FOUND)?;
                Err(why.clone())
            }
        };
        let mut function = Function { module, kernel, dynamic_shared_bytes: 0 };
        function.dynamic_shared_bytes = SHARED_BYTES - function.static_shared_bytes();
        *found = state.functions.add(device, function);
    }

    fn cuFuncGetAttribute(state in device, value: *mut i32, attribute: i32, function: u64) {
        let function = state.functions.get(device, function)?;
        *value = match attribute {
            0 => function.max_threads() as i32,
            1 => function.static_shared_bytes() as i32,
            _ => return Err(misuse(INVALID_VALUE, "a function's attribute that is not simulated")),
        };
    }

    fn cuFuncSetAttribute(state in device, function: u64, attribute: i32, value: i32) {
        let function = state.functions.get(device, function)?;
        require(attribute == 8, "a function's attribute that is not simulated")?;
        let room = SHARED_BYTES_ON_REQUEST - function.static_shared_bytes();
        require(value as usize <= room, "more shared memory than the device has")?;
        function.dynamic_shared_bytes = value as usize;
    }

    fn cuLaunchKernel(
        state in device,
        function: u64,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: u64,
        params: *const *const u8,
        extra: usize
    ) {
        let function = state.functions.get(device, function)?;
        let kernel = function.kernel.clone().map_err(|why| {
            eprintln!("simulated driver: a cubin cannot run: {why}");
            NOT_SUPPORTED
        })?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let within = |sizes: [u32; 3], most: [u32; 3]| {
            sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size))
        };
        require(within(grid, MAX_GRID) && within(block, MAX_BLOCK), "a launch out of range")?;
        require(block_x * block_y * block_z <= function.max_threads(), "too many threads")?;
        let shared_bytes = shared_bytes as usize;
        require(shared_bytes <= function.dynamic_shared_bytes, "too much shared memory")?;
        require(extra == 0 && params.is_null() == kernel.params.is_empty(), "no parameters")?;
        let mut launch = Launch { device, grid, block, shared_bytes, params: Vec::new() };
        for (index, place) in kernel.params.iter().enumerate() {
            launch.params.resize(place.start, 0);
            launch.params.extend(std::slice::from_raw_parts(*params.add(index), place.len()));
        }
        state.queue(device, stream, move |memory| {
            ptx::run(&kernel, &launch, memory).map_err(|(code, why)| {
                eprintln!("simulated driver: {} failed: {why}", kernel.name);
                code
            })
        })?;
    }
}
