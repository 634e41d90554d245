//! Runs a property for many seeds.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

pub(crate) fn for_seeds(seeds: u64, property: impl Fn(&mut Rng)) {
    for seed in 0..seeds {
        let run = catch_unwind(AssertUnwindSafe(|| property(&mut Rng::with_seed(seed))));
        assert!(run.is_ok(), "the property fails with seed {seed}");
    }
}

pub(crate) fn pick<T: Copy>(random: &mut Rng, from: &[T]) -> T {
    from[random.usize(..from.len())]
}
