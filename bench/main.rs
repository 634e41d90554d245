//! `cargo bench` measures Adam in the sandbox, steps through a real server from Rust and Python,
//! swaps, scaling and failover, checkpoints, and the master.
//!
//! Arguments choose benchmarks by name. docs/performance.md has the method.

mod adam;
mod elastic;
mod job;
mod master;
mod periodic;
mod python;
mod swap;
mod timing;
mod workloads;

use std::path::Path;

use anyhow::{Result, ensure};

const SATEEN: &str = env!("CARGO_BIN_EXE_sateen");

type Benchmark = fn(&Path) -> Result<()>;

const BENCHMARKS: [(&str, Benchmark); 16] = [
    ("adam", adam::compare),
    ("load", adam::load),
    ("async", |sateen| workloads::run(sateen, "async")),
    ("sync", |sateen| workloads::run(sateen, "sync")),
    ("python", python::compare),
    ("swap", swap::delays),
    ("swaps", swap::memory),
    ("scale", elastic::scale),
    ("failover", elastic::failover),
    ("replica", elastic::replica),
    ("checkpoint", elastic::checkpoint),
    ("periodic", periodic::cost),
    ("restart", master::restart),
    ("launch", master::launch),
    ("takeover", master::takeover),
    ("place", master::place),
];

fn main() -> Result<()> {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let names = BENCHMARKS.map(|(name, _)| name);
    ensure!(wanted.iter().all(|name| names.contains(&name.as_str())), "choose from {names:?}");
    for (name, benchmark) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            benchmark(Path::new(SATEEN))?;
        }
    }
    Ok(())
}
