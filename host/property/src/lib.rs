//! Seeded cases and damaged input, for the tests of parsers and decoders. No binary has it.
//!
//! A failure names its seed. `PROPERTY_SEEDS=7..8` runs that one alone, and a wider range searches on.

mod case;

use std::io::Write;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Duration;
use std::{env, fs, io, process, thread};

use tempfile::TempDir;

pub use case::Case;

const SEEDS: &str = "PROPERTY_SEEDS";
/// Only a case that hangs takes this long.
const PATIENCE: Duration = Duration::from_secs(60);
/// More than all the tests that share a process allocate and free again.
const HUGE_KIB: u64 = 1 << 20;
const SHOWN_BYTES: usize = 2000;

/// Runs `property` on so many `cases`. One fails if it panics, hangs or makes a huge allocation.
#[track_caller]
pub fn check(cases: u64, mut property: impl FnMut(&mut Case)) {
    let (begin, begun) = channel();
    let test = thread::current().name().unwrap_or_default().to_owned();
    thread::spawn(move || watch(&test, &begun));
    for seed in chosen_seeds().unwrap_or(0..cases) {
        let _ = begin.send(seed);
        let (mut case, [earlier_peak, _]) = (Case::new(seed), address_space());
        let outcome = catch_unwind(AssertUnwindSafe(|| property(&mut case)));
        let fault = match address_space() {
            _ if outcome.is_err() => "panicked",
            [peak, now] if peak > earlier_peak.max(now + HUGE_KIB) => "allocated over 1 GiB",
            _ => continue,
        };
        let (bytes, input) = (case.damaged.len(), &case.damaged);
        let input = input[..bytes.min(SHOWN_BYTES)].escape_ascii();
        let next = seed + 1;
        panic!("{SEEDS}={seed}..{next} {fault}; its last damaged input, of {bytes} bytes: {input}");
    }
}

/// A temporary folder, in memory if that can be had. On a disk, rewriting files takes most of the time.
pub fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).expect("a test can make a folder")
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var(SEEDS).ok()?;
    let range = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    Some(range.unwrap_or_else(|| panic!("{SEEDS} must be a range such as 7..8, not {text:?}")))
}

/// Nothing can stop a thread that hangs, so this ends the process.
fn watch(test: &str, begun: &Receiver<u64>) {
    let mut seed = 0;
    loop {
        match begun.recv_timeout(PATIENCE) {
            Ok(next) => seed = next,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // The test harness would keep what `eprintln` is given.
                let _ = writeln!(io::stderr(), "{test}: {SEEDS}={seed}..{} hangs", seed + 1);
                process::exit(101);
            }
        }
    }
}

/// The most KiB that this process has had, and those that it has. Untouched memory counts too.
fn address_space() -> [u64; 2] {
    let status = fs::read_to_string("/proc/self/status").expect("Linux describes each process");
    ["VmPeak:", "VmSize:"].map(|name| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"));
        value.and_then(|value| value.trim().parse().ok()).expect("a process has a size")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(property: fn(&mut Case)) -> String {
        *catch_unwind(|| check(100, property)).unwrap_err().downcast().unwrap()
    }

    /// One test, since the allocation would be blamed on any that ran beside it.
    #[test]
    fn a_panic_or_a_huge_allocation_fails_with_its_seed_and_input() {
        let panic = failure(|case| assert_ne!(case.damage(b"whole"), b"who"));
        assert!(panic.starts_with(SEEDS) && panic.ends_with("of 3 bytes: who"), "{panic}");
        let huge = failure(|_| drop(std::hint::black_box(Vec::<u8>::with_capacity(3 << 29))));
        assert!(huge.contains("=0..1 allocated over 1 GiB"), "{huge}");
    }
}
