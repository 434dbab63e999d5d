//! Runs a kernel. Each thread runs alone until it must wait for others, so a missing barrier gives
//! a wrong answer every time.

use super::{CONSTANTS, Instruction, Kernel, Operation, Shuffle, Space, Type};
use crate::memory::{Access, Memory, POISON};
use crate::state::{Code, ILLEGAL_ADDRESS, LAUNCH_FAILED, MISALIGNED_ADDRESS};

const WARP: usize = 32;

pub(crate) struct Launch {
    pub(crate) device: usize,
    pub(crate) grid: [u32; 3],
    pub(crate) block: [u32; 3],
    pub(crate) shared_bytes: usize,
    pub(crate) params: Vec<u8>,
}

/// The error of the context, and why.
type Fault = (Code, String);

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Ready,
    AtBarrier,
    AtShuffle(Shuffle),
    Ended,
}

#[derive(Clone)]
struct Thread {
    registers: Vec<u64>,
    local: Vec<u8>,
    next: usize,
    status: Status,
}

struct Block<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    memory: &'a Memory,
    shared: Vec<u8>,
}

/// Every place in a grid or a block, with x changing fastest.
fn places([width, height, depth]: [u32; 3]) -> impl Iterator<Item = [u32; 3]> {
    (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [x, y, z])))
}

pub(crate) fn run(kernel: &Kernel, launch: &Launch, memory: &Memory) -> Result<(), Fault> {
    let local = vec![POISON; kernel.local_bytes];
    let fresh =
        Thread { registers: kernel.registers.clone(), local, next: 0, status: Status::Ready };
    let mut threads = vec![fresh.clone(); places(launch.block).count()];
    for in_grid in places(launch.grid) {
        for (thread, in_block) in threads.iter_mut().zip(places(launch.block)) {
            thread.registers.copy_from_slice(&fresh.registers);
            thread.local.fill(POISON);
            (thread.next, thread.status) = (0, Status::Ready);
            let special = [in_block, launch.block, in_grid, launch.grid];
            for (register, &value) in thread.registers.iter_mut().zip(special.as_flattened()) {
                *register = value.into();
            }
        }
        let shared = vec![POISON; kernel.shared_bytes + launch.shared_bytes];
        Block { kernel, launch, memory, shared }.run(&mut threads)?;
    }
    Ok(())
}

impl Block<'_> {
    fn run(&mut self, threads: &mut [Thread]) -> Result<(), Fault> {
        loop {
            for thread in threads.iter_mut() {
                while thread.status == Status::Ready {
                    let instruction = (self.kernel.code.get(thread.next))
                        .ok_or_else(|| (LAUNCH_FAILED, "it ran past its end".to_owned()))?;
                    thread.next += 1;
                    self.step(thread, instruction)
                        .map_err(|code| (code, instruction.text.clone()))?;
                }
            }
            let mut shuffled = false;
            for warp in threads.chunks_mut(WARP) {
                shuffled |= self.shuffle(warp)?;
            }
            if shuffled {
                continue;
            }
            let mut waiting =
                threads.iter_mut().filter(|thread| thread.status == Status::AtBarrier);
            let Some(first) = waiting.next() else { return Ok(()) };
            first.status = Status::Ready;
            for thread in waiting {
                if thread.next != first.next {
                    return Err((LAUNCH_FAILED, "threads wait at different barriers".to_owned()));
                }
                thread.status = Status::Ready;
            }
        }
    }

    /// Completes the shuffle that a warp waits at, and says whether there was one.
    fn shuffle(&self, warp: &mut [Thread]) -> Result<bool, Fault> {
        let waiting = |thread: &Thread| match thread.status {
            Status::AtShuffle(mode) => Some((mode, &self.kernel.code[thread.next - 1])),
            _ => None,
        };
        let offered: Vec<_> = (warp.iter())
            .map(|thread| waiting(thread).map(|(_, at)| thread.registers[at.rest[0]]))
            .collect();
        for (lane, thread) in warp.iter_mut().enumerate() {
            let Some((mode, at)) = waiting(thread) else { continue };
            let [b, c] = [1, 2].map(|index| thread.registers[at.rest[index]] as i32);
            let (lane, b, segment) = (lane as i32, b & 31, c >> 8 & 31);
            let limit = lane & segment | c & 31 & !segment;
            let source = match mode {
                Shuffle::Up => lane - b,
                Shuffle::Down => lane + b,
                Shuffle::Butterfly => lane ^ b,
                Shuffle::Index => lane & segment | b & !segment,
            };
            let valid = if mode == Shuffle::Up { source >= limit } else { source <= limit };
            let value = offered.get(if valid { source } else { lane } as usize).copied().flatten();
            let value =
                value.ok_or_else(|| (LAUNCH_FAILED, "a shuffle from an idle lane".into()))?;
            for (&register, value) in at.first.iter().zip([value, valid.into()]) {
                thread.registers[register] = value;
            }
            thread.status = Status::Ready;
        }
        Ok(offered.iter().any(Option::is_some))
    }

    #[inline]
    fn step(&mut self, thread: &mut Thread, instruction: &Instruction) -> Result<(), Code> {
        let Instruction { guard, operation, data_type, first, rest, offset, .. } = instruction;
        let Thread { registers, local, next, status } = thread;
        if guard.is_some_and(|(predicate, wanted)| (registers[predicate] & 1 == 1) != wanted) {
            return Ok(());
        }
        let size = data_type.bits as usize / 8;
        match *operation {
            Operation::Calculate(ref calculation) => {
                let operands = std::array::from_fn(|n| rest.get(n).map_or(0, |&r| registers[r]));
                registers[first[0]] = calculation.apply(*data_type, operands);
            }
            Operation::Move => {
                let bits =
                    |count: usize| Type { bits: data_type.bits / count as u32, ..*data_type };
                let (from, to) = (bits(rest.len()), bits(first.len()));
                let parts = rest.iter().zip(0..);
                let whole = parts
                    .fold(0, |all, (&r, n)| all | from.extend(registers[r]) << (n * from.bits));
                for (&register, n) in first.iter().zip(0..) {
                    registers[register] = to.extend(whole >> (n * to.bits));
                }
            }
            Operation::Rebase(by) => registers[first[0]] = registers[rest[0]].wrapping_add(by),
            Operation::Load(space) => {
                let at = (space, registers[rest[0]], *offset);
                let from = self.find(local, at, size * first.len(), false)?;
                for (n, &register) in first.iter().enumerate() {
                    // SAFETY: `find` has checked the range.
                    registers[register] =
                        data_type.extend(unsafe { read(from.add(n * size), size) });
                }
            }
            Operation::Store(space) => {
                let at = (space, registers[first[0]], *offset);
                let to = self.find(local, at, size * rest.len(), true)?;
                for (n, &register) in rest.iter().enumerate() {
                    // SAFETY: `find` has checked the range.
                    unsafe {
                        to.add(n * size).copy_from(registers[register].to_le_bytes().as_ptr(), size)
                    };
                }
            }
            Operation::Atomic(space, ref calculation) => {
                let place = self.find(local, (space, registers[rest[0]], *offset), size, true)?;
                // SAFETY: `find` has checked the range.
                unsafe {
                    let old = read(place, size);
                    let new = calculation.apply(*data_type, [old, registers[rest[1]], 0, 0]);
                    place.copy_from(new.to_le_bytes().as_ptr(), size);
                    registers[first[0]] = old;
                }
            }
            Operation::Branch => *next = registers[first[0]] as usize,
            Operation::Barrier => *status = Status::AtBarrier,
            Operation::Shuffle(mode) => *status = Status::AtShuffle(mode),
            Operation::Return => *status = Status::Ended,
            Operation::Trap => return Err(LAUNCH_FAILED),
        }
        Ok(())
    }

    /// Where `len` bytes are, if they are aligned to their size and may be touched so.
    fn find(
        &mut self,
        local: &mut [u8],
        (space, base, offset): (Space, u64, u64),
        len: usize,
        writing: bool,
    ) -> Result<*mut u8, Code> {
        const SHARED: u64 = Space::Shared as u64;
        const LOCAL: u64 = Space::Local as u64;
        const PARAM: u64 = Space::Param as u64;
        let address = match (space, base.wrapping_add(offset)) {
            (Space::Generic, address) => address,
            (Space::Global, SHARED..CONSTANTS) => return Err(ILLEGAL_ADDRESS),
            (Space::Global, address) => address,
            // These spaces' addresses may come in 32-bit registers.
            (_, address) => space as u64 + u64::from(address as u32),
        };
        if !address.is_multiple_of(len as u64) {
            return Err(MISALIGNED_ADDRESS);
        }
        let start = (address % (1 << 60)) as usize;
        let range = start..start + len;
        let read_only = |bytes: &[u8]| bytes.as_ptr().cast_mut();
        let found = match address >> 60 << 60 {
            SHARED => self.shared.get_mut(range).map(<[u8]>::as_mut_ptr),
            LOCAL => local.get_mut(range).map(<[u8]>::as_mut_ptr),
            PARAM | CONSTANTS if writing => None,
            PARAM => self.launch.params.get(range).map(read_only),
            CONSTANTS => self.kernel.constants.get(range).map(read_only),
            _ => {
                let access = if writing { Access::Write } else { Access::Read };
                self.memory.find(self.launch.device, address, len, access)
            }
        };
        found.ok_or(ILLEGAL_ADDRESS)
    }
}

/// # Safety
///
/// `size` bytes, at most 8, must be readable at `from`.
unsafe fn read(from: *const u8, size: usize) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the caller's promise.
    unsafe { from.copy_to(bytes.as_mut_ptr(), size) };
    u64::from_le_bytes(bytes)
}
