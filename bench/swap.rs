//! What a swap costs the steps of a sync job, and what many cost in memory.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::job::{NAME, Running};
use crate::timing::{Spread, gradient, seconds};
use crate::workloads::{self, BATCH, DIM};

const ROWS: u64 = 5_000_000;
const ROUNDS: usize = 11;
/// Past the end of a probation, when slots are freed.
const STEPS_AFTER: u64 = 130;
const SWAPS: usize = 1000;

fn swap(running: &Running, plugin: &str, rate: usize) -> Result<()> {
    running.sateen(&["swap", NAME, "sparse", plugin, "--param", &format!("lr={rate}e-4")]).map(drop)
}

pub(crate) fn delays(sateen: &Path) -> Result<()> {
    let running = workloads::start(sateen, "sync")?;
    let job = running.connect("trainer")?;
    let table = workloads::table(&job)?;
    workloads::fill(&job, &table, ROWS)?;
    let (batches, gradients) = (workloads::uniform_batches(ROWS), gradient(BATCH * DIM));
    let mut step = workloads::sparse_step(&job, &table, &batches, &gradients);

    // How much longer than the median the longest step takes, while `command` runs and after it.
    let mut delay = |command: &(dyn Fn() -> Result<()> + Sync)| {
        let mut times = Vec::new();
        thread::scope(|scope| {
            let command = scope.spawn(command);
            while !command.is_finished() {
                times.push(seconds(&mut step)?);
            }
            command.join().map_err(|_| anyhow!("the command has panicked"))?
        })?;
        (0..STEPS_AFTER).try_for_each(|_| seconds(&mut step).map(|time| times.push(time)))?;
        let Spread { median, most, .. } = Spread::of(times);
        anyhow::Ok([median * 1e3, (most - median) * 1e3])
    };
    let mut rounds = Vec::new();
    for round in 1..=ROUNDS {
        delay(&|| swap(&running, "sgd", 1))?;
        rounds.push([
            delay(&|| swap(&running, "adam", 1))?,
            delay(&|| swap(&running, "adam", 1 + round))?,
            delay(&|| Ok(()))?,
        ]);
    }
    println!("Steps on {ROWS} rows, in ms: the median, and the longest one's excess in each round");
    for (column, name) in
        ["a swap that adds slots", "one that keeps them", "no swap"].iter().enumerate()
    {
        let [step, Spread { median, least, most }] =
            [0, 1].map(|it| Spread::of(rounds.iter().map(|round| round[column][it]).collect()));
        println!("  {name:<24} {:5.1}  +{median:.1} ({least:.1} to {most:.1})", step.median);
    }
    Ok(())
}

pub(crate) fn memory(sateen: &Path) -> Result<()> {
    let running = workloads::start(sateen, "sync")?;
    let job = running.connect("trainer")?;
    let table = workloads::table(&job)?;
    workloads::fill(&job, &table, 100_000)?;
    let (batches, gradients) = (workloads::uniform_batches(100_000), gradient(BATCH * DIM));
    let (is_done, began) = (AtomicBool::new(false), Instant::now());
    println!("MiB of the server and the master, while three optimizers take turns under load");
    let swaps = || {
        for (count, plugin) in (1..=SWAPS).zip(["sgd", "adam", "adagrad"].into_iter().cycle()) {
            swap(&running, plugin, count)?;
            if count % (SWAPS / 5) == 0 || count == 50 {
                let status = running.status()?;
                let [server, master] =
                    [&status["groups"]["servers"]["instances"][0], &status["master"]].map(|it| {
                        it["memory_bytes"].as_f64().map(|bytes| bytes / f64::from(1 << 20))
                    });
                let (server, master) = server.zip(master).context("the job does not run")?;
                println!("  after {count:4} swaps  {server:6.1}  {master:5.1}");
            }
        }
        anyhow::Ok(began.elapsed() / SWAPS as u32)
    };
    let each: Duration = thread::scope(|scope| {
        let trainer = scope.spawn(|| {
            let mut step = workloads::sparse_step(&job, &table, &batches, &gradients);
            while !is_done.load(SeqCst) {
                step()?;
            }
            anyhow::Ok(())
        });
        let swapped = swaps();
        is_done.store(true, SeqCst);
        ensure!(trainer.join().is_ok_and(|trained| trained.is_ok()), "training has failed");
        swapped
    })?;
    println!("  a swap takes {each:.0?}");
    Ok(())
}
