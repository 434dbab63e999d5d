//! A thread's floating-point mode: how it rounds, whether it flushes tiny numbers, and what traps.
//!
//! A program may set its own, and a new thread inherits its starter's. The host's arithmetic and every
//! backend's is written for the default.

/// While it lives, its thread has the default mode.
pub(crate) struct DefaultMode(Option<Mode>);

impl DefaultMode {
    #[inline(always)]
    pub(crate) fn enter() -> Self {
        Self((!Mode::is_default()).then(|| Mode::DEFAULT.set()))
    }
}

impl Drop for DefaultMode {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(earlier) = self.0 {
            earlier.set();
        }
    }
}

/// Gives one of the host's own threads the default mode for good.
pub(crate) fn reset() {
    Mode::DEFAULT.set();
}

#[cfg(target_arch = "x86_64")]
use x86::Mode;

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::mem::MaybeUninit;

    /// The control registers of the vector unit, and of the older unit that `long double` uses.
    #[derive(Clone, Copy)]
    pub(super) struct Mode(u32, u16);

    /// These bits record what has happened, and control nothing.
    const FLAGS: u32 = 0x3f;

    #[inline(always)]
    fn vector_mode() -> u32 {
        let mut bits = MaybeUninit::<u32>::uninit();
        // SAFETY: the instruction writes the four bytes that are then read.
        unsafe {
            asm!("stmxcsr [{}]", in(reg) bits.as_mut_ptr(), options(nostack, preserves_flags));
            bits.assume_init()
        }
    }

    impl Mode {
        pub(super) const DEFAULT: Self = Self(0x1f80, if cfg!(windows) { 0x27f } else { 0x37f });

        /// The C library sets both registers together, so one of them tells.
        #[inline(always)]
        pub(super) fn is_default() -> bool {
            vector_mode() & !FLAGS == Self::DEFAULT.0
        }

        /// Returns the mode that the thread had.
        #[cold]
        pub(super) fn set(self) -> Self {
            let mut earlier = Self(vector_mode(), 0);
            // SAFETY: each mode is the default, or one that this thread had. The old unit's flags are
            // cleared, since a flag that is set raises its trap as soon as that is turned on.
            unsafe {
                asm!(
                    "fnstcw [{}]", "fnclex", "fldcw [{}]", "ldmxcsr [{}]",
                    in(reg) &raw mut earlier.1, in(reg) &raw const self.1, in(reg) &raw const self.0,
                    options(nostack),
                );
            }
            earlier
        }
    }
}

/// The control register of an Arm processor. On any other, the mode is left alone.
#[cfg(not(target_arch = "x86_64"))]
#[derive(Clone, Copy)]
struct Mode(u64);

#[cfg(not(target_arch = "x86_64"))]
impl Mode {
    const DEFAULT: Self = Self(0);

    fn current() -> Self {
        #[allow(unused_mut)]
        let mut mode = Self::DEFAULT;
        #[cfg(target_arch = "aarch64")]
        // SAFETY: this only reads the register.
        unsafe {
            std::arch::asm!("mrs {}, fpcr", out(reg) mode.0, options(nomem, nostack));
        }
        mode
    }

    fn is_default() -> bool {
        Self::current().0 == Self::DEFAULT.0
    }

    fn set(self) -> Self {
        let earlier = Self::current();
        #[cfg(target_arch = "aarch64")]
        // SAFETY: each mode is the default, or one that this thread had.
        unsafe {
            std::arch::asm!("msr fpcr, {}", in(reg) self.0, options(nostack));
        }
        earlier
    }
}
