//! What scaling, a server's death, a replica and a checkpoint cost the steps of a job.

use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};
use sateen_client::{Job, Table};

use crate::job::{NAME, Running};
use crate::timing::{Spread, gradient, seconds, window};
use crate::workloads::{self, BATCH, DIM};

const ROWS: u64 = 2_000_000;
const ROUNDS: usize = 7;
const CALM_STEPS: usize = 200;

/// Two servers with a full table, and one trainer.
struct Load {
    job: Job,
    table: Table,
    batches: Vec<Vec<u64>>,
    gradients: Vec<f32>,
    running: Running,
}

impl Load {
    fn start(sateen: &Path, mode: &str, replicas: u32) -> Result<Self> {
        let servers = format!("servers = {{ instances = 2, replicas = {replicas} }}");
        let running = workloads::start_with(sateen, mode, &servers)?;
        let job = running.connect("trainer")?;
        let table = workloads::table(&job)?;
        workloads::fill(&job, &table, ROWS)?;
        let (batches, gradients) = (workloads::uniform_batches(ROWS), gradient(BATCH * DIM));
        Ok(Self { job, table, batches, gradients, running })
    }

    fn step(&self) -> impl FnMut() -> Result<()> {
        workloads::sparse_step(&self.job, &self.table, &self.batches, &self.gradients)
    }

    /// In ms.
    fn median_step(&self) -> Result<f64> {
        let mut step = self.step();
        let times = (0..CALM_STEPS).map(|_| seconds(&mut step)).collect::<Result<_>>()?;
        Ok(Spread::of(times).median * 1e3)
    }

    /// The ms of each step that is under way while `work` is.
    fn steps_during(&self, work: impl FnOnce(&Running) -> Result<()> + Send) -> Result<Vec<f64>> {
        let (mut step, mut times, running) = (self.step(), Vec::new(), &self.running);
        thread::scope(|scope| {
            let work = scope.spawn(|| work(running));
            while times.is_empty() || !work.is_finished() {
                times.push(seconds(&mut step)? * 1e3);
            }
            work.join().map_err(|_| anyhow!("the command has panicked"))?
        })?;
        ensure!(self.table.rows()? == ROWS, "rows were lost");
        Ok(times)
    }
}

fn resize(running: &Running, servers: u32) -> Result<()> {
    running.sateen(&["scale", NAME, &format!("servers={servers}")]).map(drop)
}

fn longest(times: &[f64]) -> f64 {
    times.iter().copied().fold(0.0, f64::max)
}

fn show(name: &str, samples: Vec<f64>) {
    let Spread { median, least, most } = Spread::of(samples);
    println!("    {name:<28} {median:8.2}  ({least:.2} to {most:.2})");
}

pub(crate) fn scale(sateen: &Path) -> Result<()> {
    println!("Servers go 2, 4, 2 under load, on {ROWS} rows");
    for (mode, replicas) in [("sync", 1), ("sync", 2), ("async", 1), ("async", 2)] {
        let load = Load::start(sateen, mode, replicas)?;
        let median = load.median_step()?;
        let round =
            |_| load.steps_during(|running| resize(running, 4).and_then(|()| resize(running, 2)));
        let rounds: Vec<_> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
        let limit = (25.0 * median).max(50.0);
        println!(
            "  {mode}, {replicas} replicas: the median step takes {median:.1} ms, so the limit is {limit:.0} ms"
        );
        show("ms of the longest step", rounds.iter().map(|times| longest(times)).collect());
        show(
            "s of both commands",
            rounds.iter().map(|times| times.iter().sum::<f64>() / 1e3).collect(),
        );
    }
    Ok(())
}

pub(crate) fn failover(sateen: &Path) -> Result<()> {
    println!("One of two servers is killed under load, on {ROWS} rows with two replicas");
    for mode in ["sync", "async"] {
        let (load, mut resumed, mut worst, mut whole) =
            (Load::start(sateen, mode, 2)?, vec![], vec![], vec![]);
        for victim in (0..2).cycle().take(ROUNDS) {
            let pid =
                load.running.status()?["groups"]["servers"]["instances"][victim]["pid"].as_i64();
            let pid =
                pid.and_then(|pid| Pid::from_raw(pid as i32)).context("the server does not run")?;
            let (mut step, killed) = (load.step(), Instant::now());
            kill_process(pid, Signal::KILL)?;
            // The first could have had its answers from the server that was dying.
            step().and_then(|()| step())?;
            resumed.push(killed.elapsed().as_secs_f64() * 1e3);
            // It waits for the recovery, and changes nothing.
            worst.push(longest(&load.steps_during(|running| resize(running, 2))?));
            whole.push(killed.elapsed().as_secs_f64());
        }
        println!("  {mode}");
        show("ms until two steps are done", resumed);
        show("ms of the longest later one", worst);
        show("s until all copies are back", whole);
    }
    Ok(())
}

pub(crate) fn replica(sateen: &Path) -> Result<()> {
    println!("Two servers under load, on {ROWS} rows; the jobs take turns");
    for mode in ["sync", "async"] {
        let [one, two] = [Load::start(sateen, mode, 1)?, Load::start(sateen, mode, 2)?];
        let round = |_| Ok([window(one.step())?, window(two.step())?]);
        compare(mode, "with a second replica", (0..ROUNDS).map(round).collect::<Result<_>>()?);
    }
    Ok(())
}

pub(crate) fn checkpoint(sateen: &Path) -> Result<()> {
    println!("Two servers under load, on {ROWS} rows, while a checkpoint is saved");
    for mode in ["sync", "async"] {
        let (load, mut rounds, mut saves) = (Load::start(sateen, mode, 1)?, Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let calm = window(load.step())?;
            let times = load
                .steps_during(|it| it.sateen(&["checkpoint", "save", NAME, "saved"]).map(drop))?;
            let took = times.iter().sum::<f64>() / 1e3;
            rounds.push([calm, times.len() as f64 / took]);
            saves.push([took, longest(&times)]);
            std::fs::remove_dir_all(load.running.home().join("saved"))?;
        }
        compare(mode, "during the save", rounds);
        show("s of the save", saves.iter().map(|it| it[0]).collect());
        show("ms of its longest step", saves.iter().map(|it| it[1]).collect());
    }
    Ok(())
}

fn compare(mode: &str, name: &str, rounds: Vec<[f64; 2]>) {
    println!("  {mode}");
    show("steps a second", rounds.iter().map(|it| it[0]).collect());
    show(name, rounds.iter().map(|it| it[1]).collect());
    show("ratio", rounds.iter().map(|it| it[1] / it[0]).collect());
}
