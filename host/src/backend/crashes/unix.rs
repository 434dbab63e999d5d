//! The signal handler, and the table of builds that it reads.
//!
//! The handler takes no lock and allocates nothing. It blames a build if the fault is in the build's
//! code, or if only libraries lie between the fault and that code on the stack. It then passes the
//! signal on to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicUsize, Ordering::SeqCst};

use super::PROGRAM_CODE;
use crate::catalog::{Candidate, needed_libraries};
use crate::config::Settings;
use crate::error::{Code, Error, Result};
use crate::modules::loaded_modules;
use crate::process::Process;
use crate::quarantine::{CrashMark, Quarantine};

const SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP];
/// How many builds can be watched at once.
const MOST_BUILDS: usize = 128;
/// How many of the libraries that a build links are known as its own.
const MOST_LIBRARIES: usize = 16;
/// How far up the stack the handler looks.
const MOST_FRAMES: usize = 48;
/// A process that is alive this many seconds after a mark has recovered from the signal.
const SURVIVAL_SECONDS: i64 = 5;

unsafe extern "C" {
    fn __cxa_atexit(
        run: extern "C" fn(*mut c_void),
        with: *mut c_void,
        owner: *mut c_void,
    ) -> c_int;
    fn __cxa_finalize(owner: *mut c_void);
}

/// A range of addresses that the handler can read while another thread sets it.
struct Span(AtomicUsize, AtomicUsize);

impl Span {
    const fn empty() -> Self {
        Self(AtomicUsize::new(0), AtomicUsize::new(0))
    }

    fn set(&self, addresses: Range<usize>) {
        self.1.store(0, SeqCst);
        self.0.store(addresses.start, SeqCst);
        self.1.store(addresses.end, SeqCst);
    }

    fn has(&self, address: usize) -> bool {
        address < self.1.load(SeqCst) && address >= self.0.load(SeqCst)
    }
}

/// What the handler knows of one build.
struct Slot {
    is_taken: AtomicBool,
    /// The descriptor of the build's mark, or -1 if no crash is to be marked.
    mark: AtomicI32,
    /// When the mark was set, in seconds of the monotonic clock; 0 if it is not set.
    marked_at: AtomicI64,
    code: Span,
    libraries: [Span; MOST_LIBRARIES],
    /// The thread that is loading the build, whose addresses are not known until it has.
    loader: AtomicI32,
}

static SLOTS: [Slot; MOST_BUILDS] = [const {
    Slot {
        is_taken: AtomicBool::new(false),
        mark: AtomicI32::new(-1),
        marked_at: AtomicI64::new(0),
        code: Span::empty(),
        libraries: [const { Span::empty() }; MOST_LIBRARIES],
        loader: AtomicI32::new(0),
    }
}; MOST_BUILDS];

/// The number of threads that are writing a mark. No descriptor is closed meanwhile.
static WRITERS: AtomicUsize = AtomicUsize::new(0);
/// The process that the slots are about. A forked child has copies of them.
static OWNER: AtomicI32 = AtomicI32::new(0);
static INSTALLED: OnceLock<Installed> = OnceLock::new();

struct Installed {
    /// What each of [`SIGNALS`] did before.
    earlier: [libc::sigaction; SIGNALS.len()],
    /// The program, and the library that hotbay is in if it is in one.
    program: Vec<Range<usize>>,
    c_library: Range<usize>,
}

/// While it lives, a crash that one build causes marks that build's file.
pub(crate) struct CrashWatch {
    slot: &'static Slot,
    process: Process,
    mark: CrashMark,
}

impl CrashWatch {
    /// Returns `None` on a system where no crash is remembered.
    pub(crate) fn new(candidate: &Candidate, settings: &Settings) -> Result<Option<Self>> {
        let mark = Quarantine::of(settings)?.prepare_crash_mark(candidate)?;
        install();
        let pid = std::process::id().cast_signed();
        if OWNER.swap(pid, SeqCst) != pid {
            // The builds that a forked child has inherited are its parent's to answer for.
            SLOTS.iter().for_each(|slot| slot.mark.store(-1, SeqCst));
        }
        let slot =
            SLOTS.iter().find(|slot| !slot.is_taken.swap(true, SeqCst)).ok_or_else(|| {
                let message = format!("more than {MOST_BUILDS} builds are loaded");
                Error::new(Code::UNAVAILABLE, message, "load fewer plugins")
            })?;
        slot.marked_at.store(0, SeqCst);
        slot.mark.store(mark.file().as_raw_fd(), SeqCst);
        Ok(Some(Self { slot, process: Process::current(), mark }))
    }

    /// The build now runs as `candidate`, with another config.
    pub(crate) fn follow(&self, candidate: &Candidate) {
        if let Err(error) = self.mark.describe(candidate) {
            tracing::warn!("a crash will not be remembered: {error}");
        }
    }

    /// Runs `load`, which maps the build from `file`, and then finds out where the build is.
    pub(crate) fn while_loading<T>(&self, file: &Path, load: impl FnOnce() -> T) -> T {
        self.slot.loader.store(thread_id(), SeqCst);
        let loaded = load();
        let (needed, mut libraries) = (needed_libraries(file), self.slot.libraries.iter());
        for module in loaded_modules() {
            if module.path == file {
                self.slot.code.set(module.addresses);
            } else if needed.iter().any(|name| module.path.ends_with(name))
                && let Some(library) = libraries.next()
            {
                library.set(module.addresses);
            }
        }
        self.slot.loader.store(0, SeqCst);
        loaded
    }

    /// Ends the watch when the program exits. A build's destructors then run under its threads, and
    /// a crash is no fault of the build's. Exit handlers run in reverse order, so call this once the
    /// build has started and has registered its own.
    pub(crate) fn end_at_exit(&self) {
        extern "C" fn stop_marking(slot: *mut c_void) {
            // SAFETY: the argument is the static slot that was registered below.
            unsafe { &*slot.cast::<Slot>() }.mark.store(-1, SeqCst);
        }
        // SAFETY: the function and its argument last as long as the process, or until `drop`.
        unsafe { __cxa_atexit(stop_marking, self.key(), self.key()) };
    }

    /// Takes back a mark that the process has outlived, as when an earlier handler jumped away.
    pub(crate) fn forget_survived(&self) {
        let marked_at = self.slot.marked_at.load(SeqCst);
        if marked_at != 0 && seconds() - marked_at >= SURVIVAL_SECONDS {
            self.slot.write(0);
        }
    }

    fn key(&self) -> *mut c_void {
        std::ptr::from_ref(self.slot).cast_mut().cast()
    }
}

impl Drop for CrashWatch {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // SAFETY: this runs and forgets only the exit handler that has this slot as its owner.
        unsafe { __cxa_finalize(self.key()) };
        self.slot.mark.store(-1, SeqCst);
        while WRITERS.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
        for span in self.slot.libraries.iter().chain([&self.slot.code]) {
            span.set(0..0);
        }
        self.slot.is_taken.store(false, SeqCst);
    }
}

impl Slot {
    /// Sets the mark to a signal's number, or clears it with 0.
    fn write(&self, signal: c_int) {
        WRITERS.fetch_add(1, SeqCst);
        self.marked_at.store(if signal == 0 { 0 } else { seconds() }, SeqCst);
        // SAFETY: the descriptor is the mark's, which stays open while there is a writer, or is -1.
        unsafe { libc::pwrite(self.mark.load(SeqCst), [signal as u8].as_ptr().cast(), 1, 0) };
        WRITERS.fetch_sub(1, SeqCst);
    }
}

fn thread_id() -> c_int {
    // SAFETY: `gettid` has no precondition.
    unsafe { libc::syscall(libc::SYS_gettid) as c_int }
}

/// Never 0.
fn seconds() -> i64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec + 1
}

/// Sets a signal's action if `new` is given, and returns the action before.
fn exchange(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`. A new action is the default, or this module's handler.
    unsafe {
        let mut before = std::mem::zeroed();
        libc::sigaction(signal, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut before);
        before
    }
}

fn handler() -> libc::sighandler_t {
    on_signal as *const () as libc::sighandler_t
}

fn install() {
    let mut is_first = false;
    let installed = INSTALLED.get_or_init(|| {
        is_first = true;
        // The first walk of a stack loads and binds the unwinder, which a handler must not do.
        stack(&mut [0; MOST_FRAMES]);
        let modules = loaded_modules();
        let with = |address| modules.iter().find(|it| it.addresses.contains(&address));
        let program = modules.first().into_iter().chain(with(handler()));
        let c_library = modules.iter().find(|it| it.path.ends_with("libc.so.6"));
        Installed {
            earlier: SIGNALS.map(|signal| exchange(signal, None)),
            program: program.map(|module| module.addresses.clone()).collect(),
            c_library: c_library.map_or(0..0, |module| module.addresses.clone()),
        }
    });
    for (signal, earlier) in SIGNALS.into_iter().zip(installed.earlier).filter(|_| is_first) {
        // The earlier handler is called from this one, so it keeps its mask and its stack. With none,
        // a thread's spare stack lets this one run after an overflow.
        let is_first_for_overflow =
            signal == libc::SIGSEGV && earlier.sa_sigaction == libc::SIG_DFL;
        let stack = if is_first_for_overflow { libc::SA_ONSTACK } else { 0 };
        let sa_flags = earlier.sa_flags | libc::SA_SIGINFO | stack;
        exchange(signal, Some(&libc::sigaction { sa_sigaction: handler(), sa_flags, ..earlier }));
    }
}

/// The addresses of this thread's calls, innermost first.
fn stack(frames: &mut [usize; MOST_FRAMES]) -> &[usize] {
    // SAFETY: the array has room for that many addresses.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr().cast(), MOST_FRAMES as c_int) };
    &frames[..depth as usize]
}

/// The address of the instruction that was interrupted, and of the one that has just called it if
/// that was a call to nowhere.
///
/// # Safety
///
/// The arguments must be those of a signal handler.
unsafe fn interrupted_at(
    info: &libc::siginfo_t,
    context: &libc::ucontext_t,
) -> (usize, Option<usize>) {
    // SAFETY: the kernel gives a fault an address. A call has just pushed its return address.
    unsafe {
        let is_at = |address| info.si_signo == libc::SIGSEGV && info.si_addr().addr() == address;
        #[cfg(target_arch = "x86_64")]
        {
            let register = |index: c_int| context.uc_mcontext.gregs[index as usize] as usize;
            let (address, top) = (register(libc::REG_RIP), register(libc::REG_RSP));
            (address, is_at(address).then(|| (top as *const usize).read_unaligned()))
        }
        #[cfg(target_arch = "aarch64")]
        {
            let address = context.uc_mcontext.pc as usize;
            (address, is_at(address).then_some(context.uc_mcontext.regs[30] as usize))
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            let _ = (is_at, context);
            (0, Some(0))
        }
    }
}

/// What one frame of the stack says about the blame.
enum Frame {
    Build(&'static Slot),
    /// The code is the program's own, or may be.
    Program,
    /// It acts for its caller.
    Library,
}

fn frame_at(address: usize, installed: &Installed) -> Frame {
    if let Some(slot) = SLOTS.iter().find(|slot| slot.code.has(address)) {
        return Frame::Build(slot);
    }
    let is_linked = installed.c_library.contains(&address)
        || SLOTS.iter().flat_map(|slot| &slot.libraries).any(|library| library.has(address));
    let is_programs = installed.program.iter().any(|code| code.contains(&address))
        || (!is_linked && PROGRAM_CODE.load(SeqCst) > 0);
    if is_programs { Frame::Program } else { Frame::Library }
}

fn culprit(
    (address, caller): (usize, Option<usize>),
    installed: &Installed,
) -> Option<&'static Slot> {
    let thread = thread_id();
    if let Some(slot) = SLOTS.iter().find(|slot| slot.loader.load(SeqCst) == thread) {
        return Some(slot);
    }
    let (mut frames, mut frame) =
        ([0; MOST_FRAMES], frame_at(caller.unwrap_or(address), installed));
    // The unwinder would itself fault on a call to nowhere.
    if matches!(frame, Frame::Library) && caller.is_none() {
        let callers = stack(&mut frames).iter().skip_while(|&&other| other != address);
        let mut callers = callers.map(|&address| frame_at(address, installed));
        frame = callers.find(|frame| !matches!(frame, Frame::Library))?;
    }
    if let Frame::Build(slot) = frame { Some(slot) } else { None }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let index = SIGNALS.iter().position(|&known| known == signal);
    let (Some(installed), Some(index)) = (INSTALLED.get(), index) else { return };
    let pid = std::process::id().cast_signed();
    // SAFETY: these are a handler's arguments, which a handler that chains to this one passes on.
    let (was_sent, is_own, place) = unsafe {
        let (Some(info), Some(context)) =
            (info.as_ref(), context.cast::<libc::ucontext_t>().as_ref())
        else {
            return;
        };
        let was_sent = info.si_code <= 0;
        // `abort` sends the signal to its own thread. Any other that was sent says nothing of the
        // code that it happens to interrupt.
        let is_own = !was_sent || (info.si_code == libc::SI_TKILL && info.si_pid() == pid);
        (was_sent, is_own, interrupted_at(info, context))
    };
    let blamed = (is_own && OWNER.load(SeqCst) == pid).then(|| culprit(place, installed)).flatten();
    if let Some(slot) = blamed {
        slot.write(signal);
    }

    let earlier = &installed.earlier[index];
    match earlier.sa_sigaction {
        libc::SIG_IGN if was_sent => {}
        libc::SIG_IGN | libc::SIG_DFL => {
            exchange(signal, Some(&libc::sigaction { sa_sigaction: libc::SIG_DFL, ..*earlier }));
            // A fault comes again by itself when its instruction is retried, and keeps its address.
            if was_sent || signal == libc::SIGTRAP {
                // SAFETY: `raise` has no precondition.
                unsafe { libc::raise(signal) };
            }
        }
        // SAFETY: the program installed this function, and the flag says which signature it has.
        function => unsafe {
            if earlier.sa_flags & libc::SA_SIGINFO == 0 {
                std::mem::transmute::<usize, extern "C" fn(c_int)>(function)(signal);
            } else {
                type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                std::mem::transmute::<usize, Handler>(function)(signal, info, context);
            }
        },
    }
    // A handler that means the process to die restores the default first. One that returns without
    // doing so has mended the fault, except that `abort` goes on to end the process regardless.
    if let Some(slot) = blamed
        && signal != libc::SIGABRT
        && exchange(signal, None).sa_sigaction != libc::SIG_DFL
    {
        slot.write(0);
    }
}
