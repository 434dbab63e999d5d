//! The signal handler.
//!
//! It takes no lock and allocates nothing. It blames a build if the fault is in the build's code, or
//! if only libraries lie between the fault and that code on the stack. It then passes the signal on
//! to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;

use super::slots::{OWNER, SLOTS, Slot, thread_id};
use crate::backend::crashes::{PROGRAM_CODE, UNCHECKED_CALLS};
use crate::modules::loaded_modules;

const SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP];
/// How far up the stack the handler looks.
const MOST_FRAMES: usize = 48;

static INSTALLED: OnceLock<Installed> = OnceLock::new();

struct Installed {
    /// What each of [`SIGNALS`] did before.
    earlier: [libc::sigaction; SIGNALS.len()],
    /// The program, and the library that hotbay is in if it is in one.
    program: Vec<Range<usize>>,
    c_library: Range<usize>,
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

/// Installs the handler, once in a process.
pub(super) fn install() {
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
    if UNCHECKED_CALLS.load(SeqCst) > 0 {
        return None;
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
