//! What the scenarios share.

mod app;
mod backend;
pub(crate) mod browser;
pub(crate) mod http;
mod job;
pub(crate) mod kubernetes;
pub(crate) mod process;
mod servers;
mod site;
pub(crate) mod slurm;

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use app::{App, GATED, IDLE, attach};
pub(crate) use backend::{Backend, on_both_backends};
pub(crate) use job::{Running, SGD};
pub(crate) use servers::{PATIENT, REPLICATED};
pub(crate) use site::{Outcome, SATEEN, Site, on_all_clusters};

/// Only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Returns the first value that `probe` gives.
#[track_caller]
pub(crate) fn eventually<T>(awaited: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {awaited}");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
pub(crate) fn until(awaited: &str, mut holds: impl FnMut() -> bool) {
    eventually(awaited, || holds().then_some(()));
}

#[track_caller]
pub(crate) fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

#[track_caller]
pub(crate) fn assert_near(values: &[f32], expected: &[f32]) {
    let near = |(value, expected): (&f32, &f32)| (value - expected).abs() < 1e-6;
    assert!(
        values.len() == expected.len() && values.iter().zip(expected).all(near),
        "{values:?} is not {expected:?}"
    );
}

pub(crate) fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// `cargo test` builds the examples beside the binary, unless it is given a target.
pub(crate) fn example(name: &str) -> String {
    let program = Path::new(SATEEN).with_file_name("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples`");
    program.to_str().unwrap().into()
}
