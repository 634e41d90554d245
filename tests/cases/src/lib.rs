//! Seeded values and damaged input, for the property tests of parsers and decoders.

mod case;

use std::cell::RefCell;
use std::env;

use procfs::process::Process;
use proptest::prelude::{Strategy, any};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tempfile::TempDir;

pub use case::Case;

/// More than all the tests that share a process allocate and free again.
const HUGE_KIB: u64 = 1 << 20;

/// Runs `property` on so many `cases`, or on `PROPTEST_CASES`. A case fails if it panics or makes a
/// huge allocation. The cases are the same in each run, unless `PROPTEST_RNG_SEED` picks others.
#[track_caller]
pub fn check(cases: u32, property: impl FnMut(&mut Case)) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(0);
    }
    let property = RefCell::new(property);
    let outcome = TestRunner::new(config).run(&any::<u64>().no_shrink(), |seed| {
        let [earlier_peak, _] = address_space();
        property.borrow_mut()(&mut Case::new(seed));
        let [peak, now] = address_space();
        assert!(peak <= earlier_peak.max(now + HUGE_KIB), "it allocated over 1 GiB");
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// A temporary folder, in memory if that can be had. On a disk, rewriting files takes most of the time.
pub fn scratch() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).expect("a test can make a folder")
}

/// The most KiB that this process has had, and those that it has. Untouched memory counts too.
fn address_space() -> [u64; 2] {
    let status =
        Process::myself().and_then(|it| it.status()).expect("Linux describes each process");
    [status.vmpeak, status.vmsize].map(|kib| kib.expect("a process has a size"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(property: fn(&mut Case)) -> String {
        *std::panic::catch_unwind(|| check(1000, property)).unwrap_err().downcast().unwrap()
    }

    /// One test, since the allocation would be blamed on any that ran beside it.
    #[test]
    fn a_panic_or_a_huge_allocation_fails() {
        let panic = failure(|case| assert_ne!(case.damage(b"whole"), b"who"));
        assert!(panic.contains("[119, 104, 111]"), "{panic}");
        let huge = failure(|_| drop(std::hint::black_box(Vec::<u8>::with_capacity(3 << 29))));
        assert!(huge.contains("allocated over 1 GiB"), "{huge}");
    }
}
