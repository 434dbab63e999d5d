//! Stand-ins for the libc functions that would tie a plugin file to the life of a thread.
//!
//! With libc's own, a thread-local with a destructor keeps the file mapped for good, and a thread
//! key leaves a pointer into unmapped code and uses up one of the process's 1,024 keys.
//! [`export!`](crate::export) binds the file to these instead. They keep destructors and keys
//! inside the file, and ask the host for one callback per thread, which the host drops if the file
//! is unmapped first. The values of such a thread are then leaked, never destroyed.
//!
//! A plugin's allocator may itself use thread keys, so nothing here uses Rust's.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};

use super::SERVICES;
use crate::{Error, Progress, Result, abi};

type Destructor = unsafe extern "C" fn(*mut c_void);
type ThreadMain = unsafe extern "C" fn(*mut c_void) -> *mut c_void;

/// The fewest keys, and the fewest rounds of their destructors, that POSIX allows.
const KEY_COUNT: usize = 128;
const KEY_ROUNDS: usize = 4;

struct Key {
    /// Odd while the key exists. A value counts only if it was set under the present number.
    serial: AtomicUsize,
    destructor: AtomicPtr<c_void>,
}

/// A thread's first destructors need no allocation, which unmapping the file would leak.
const INLINE_DESTRUCTORS: usize = 32;

struct Registered {
    destructor: Destructor,
    object: *mut c_void,
    next: *mut Registered,
}

/// One thread's share. It needs no destructor itself.
struct Local {
    values: [Cell<(usize, *mut c_void)>; KEY_COUNT],
    /// A stack, whose lowest nodes are those of `inline`.
    destructors: Cell<*mut Registered>,
    depth: Cell<usize>,
    inline: [UnsafeCell<MaybeUninit<Registered>>; INLINE_DESTRUCTORS],
    exit_registered: Cell<bool>,
    /// The plugin started this thread, and it is counted in `THREADS`.
    own: Cell<bool>,
}

static KEYS: [Key; KEY_COUNT] =
    [const { Key { serial: AtomicUsize::new(0), destructor: AtomicPtr::new(null_mut()) } };
        KEY_COUNT];
/// Threads that the plugin started and that may still run its code.
static THREADS: AtomicUsize = AtomicUsize::new(0);
/// libc holds a pointer into this file.
static TIED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LOCAL: Local = const {
        Local {
            values: [const { Cell::new((0, null_mut())) }; KEY_COUNT],
            destructors: Cell::new(null_mut()),
            depth: Cell::new(0),
            inline: [const { UnsafeCell::new(MaybeUninit::uninit()) }; INLINE_DESTRUCTORS],
            exit_registered: Cell::new(false),
            own: Cell::new(false),
        }
    };
}

pub(super) fn can_unload() -> Result<Progress> {
    if TIED.load(SeqCst) {
        return Err(Error::unsupported(
            "it used a thread or a thread-local before its first instance was created",
        ));
    }
    Ok(if THREADS.load(SeqCst) == 0 { Progress::Done } else { Progress::Pending })
}

/// libc's own function of this name. Ours are hidden, so the lookup passes them by.
fn from_libc(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// Sees to it that [`run_exit`] runs when this thread ends.
fn register_exit(local: &Local) {
    if local.exit_registered.replace(true) {
        return;
    }
    if let Some((context, service)) = SERVICES.get().and_then(|s| Some((s.context, s.thread_exit?)))
    {
        // A refusal means that the thread is past its destructors; its values are then leaked.
        // SAFETY: the service is valid while this file is mapped.
        unsafe { (service.register)(context, abi::ThreadExit { run: run_exit }) };
        return;
    }
    unsafe extern "C" fn run(_: *mut c_void) {
        // SAFETY: libc calls this as the thread ends.
        unsafe { run_exit() }
    }
    type Register = unsafe extern "C" fn(Destructor, *mut c_void, *const AtomicBool) -> c_int;
    TIED.store(true, SeqCst);
    // SAFETY: that is the function's signature. Its last argument is any address in this file,
    // which libc then keeps mapped.
    unsafe {
        let register: Option<Register> =
            std::mem::transmute(from_libc(c"__cxa_thread_atexit_impl"));
        register.map(|register| register(run, null_mut(), &TIED));
    }
}

/// Runs this thread's destructors in libc's order: thread-locals, newest first, then keys.
unsafe extern "C" fn run_exit() {
    LOCAL.with(|local| {
        for _ in 0..KEY_ROUNDS {
            while !local.destructors.get().is_null() {
                let node = local.destructors.get();
                // SAFETY: `on_thread_exit` filled the node, and only this thread has it.
                unsafe {
                    let Registered { destructor, object, next } = node.read();
                    local.destructors.set(next);
                    if local.depth.replace(local.depth.get() - 1) > INLINE_DESTRUCTORS {
                        libc::free(node.cast());
                    }
                    destructor(object);
                }
            }
            for (key, slot) in KEYS.iter().zip(&local.values) {
                let (serial, value) = slot.get();
                let destructor = key.destructor.load(SeqCst);
                if !value.is_null() && !destructor.is_null() && serial == key.serial.load(SeqCst) {
                    slot.set((serial, null_mut()));
                    // SAFETY: `key_create` was given this destructor for this key's values.
                    unsafe { std::mem::transmute::<*mut c_void, Destructor>(destructor)(value) };
                }
            }
        }
        local.exit_registered.set(false);
        if local.own.replace(false) {
            // The host keeps the file mapped until this function has returned.
            THREADS.fetch_sub(1, SeqCst);
        }
    });
}

/// Stands in for `__cxa_thread_atexit_impl`.
///
/// # Safety
///
/// As for that function.
pub unsafe extern "C" fn on_thread_exit(
    destructor: Destructor,
    object: *mut c_void,
    _image: *mut c_void,
) -> c_int {
    LOCAL.with(|local| {
        let node = match local.inline.get(local.depth.get()) {
            Some(free) => free.get().cast::<Registered>(),
            // SAFETY: `malloc` has no precondition.
            None => unsafe { libc::malloc(size_of::<Registered>()) }.cast(),
        };
        if node.is_null() {
            return -1;
        }
        // SAFETY: the node has this size, and is not on the stack.
        unsafe { node.write(Registered { destructor, object, next: local.destructors.get() }) };
        local.destructors.set(node);
        local.depth.set(local.depth.get() + 1);
        register_exit(local);
        0
    })
}

/// Stands in for `pthread_create`, and counts the thread.
///
/// # Safety
///
/// As for that function.
pub unsafe extern "C" fn create_thread(
    thread: *mut libc::pthread_t,
    attributes: *const libc::pthread_attr_t,
    main: ThreadMain,
    argument: *mut c_void,
) -> c_int {
    type Start = (ThreadMain, *mut c_void);
    type Create = unsafe extern "C" fn(
        *mut libc::pthread_t,
        *const libc::pthread_attr_t,
        ThreadMain,
        *mut c_void,
    ) -> c_int;

    unsafe extern "C" fn counted(start: *mut c_void) -> *mut c_void {
        LOCAL.with(|local| {
            local.own.set(true);
            register_exit(local);
        });
        // SAFETY: `create_thread` filled this block and gave it up.
        unsafe {
            let (main, argument) = start.cast::<Start>().read();
            libc::free(start);
            main(argument)
        }
    }

    // SAFETY: that is `pthread_create`'s signature, and the caller vouches for its arguments.
    // The block is written only once allocated, and freed here only if no thread received it.
    unsafe {
        let create: Option<Create> = std::mem::transmute(from_libc(c"pthread_create"));
        let Some(create) = create else { return libc::ENOSYS };
        let start = libc::malloc(size_of::<Start>());
        if start.is_null() {
            return libc::EAGAIN;
        }
        start.cast::<Start>().write((main, argument));
        THREADS.fetch_add(1, SeqCst);
        let status = create(thread, attributes, counted, start);
        if status != 0 {
            THREADS.fetch_sub(1, SeqCst);
            libc::free(start);
        }
        status
    }
}

/// Stands in for `pthread_key_create`.
///
/// # Safety
///
/// As for that function.
pub unsafe extern "C" fn key_create(
    out: *mut libc::pthread_key_t,
    destructor: *mut c_void,
) -> c_int {
    let claim = |serial: usize| (serial % 2 == 0).then_some(serial + 1);
    let free = KEYS.iter().position(|key| key.serial.fetch_update(SeqCst, SeqCst, claim).is_ok());
    let Some(index) = free else { return libc::EAGAIN };
    KEYS[index].destructor.store(destructor, SeqCst);
    // SAFETY: the caller vouches for `out`.
    unsafe { out.write(index as libc::pthread_key_t) };
    0
}

/// Stands in for `pthread_key_delete`.
pub extern "C" fn key_delete(key: libc::pthread_key_t) -> c_int {
    let release = |serial: usize| (serial % 2 == 1).then_some(serial + 1);
    match KEYS.get(key as usize).map(|key| key.serial.fetch_update(SeqCst, SeqCst, release)) {
        Some(Ok(_)) => 0,
        _ => libc::EINVAL,
    }
}

/// Stands in for `pthread_getspecific`.
pub extern "C" fn key_get(key: libc::pthread_key_t) -> *mut c_void {
    let Some(entry) = KEYS.get(key as usize) else { return null_mut() };
    let (serial, value) = LOCAL.with(|local| local.values[key as usize].get());
    if serial == entry.serial.load(SeqCst) { value } else { null_mut() }
}

/// Stands in for `pthread_setspecific`.
pub extern "C" fn key_set(key: libc::pthread_key_t, value: *mut c_void) -> c_int {
    let Some(entry) = KEYS.get(key as usize) else { return libc::EINVAL };
    LOCAL.with(|local| {
        local.values[key as usize].set((entry.serial.load(SeqCst), value));
        if !value.is_null() && !entry.destructor.load(SeqCst).is_null() {
            register_exit(local);
        }
    });
    0
}
