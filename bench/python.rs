//! The sparse workloads from Python and from Rust, which take turns as one job's trainer.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use sateen_spec::var;

use crate::job::{NAME, Running};
use crate::timing::{Spread, gradient, window};
use crate::workloads::{self, BATCH, DIM, ROWS};

/// After one to warm up.
const ROUNDS: usize = 11;

pub(crate) fn compare(sateen: &Path) -> Result<()> {
    let import = Command::new("python").args(["-c", "import sateen"]).output();
    if !import.is_ok_and(|import| import.status.success()) {
        println!("Python is skipped: `python` needs `pip install host/python`");
        return Ok(());
    }
    for mode in ["async", "sync"] {
        println!("Python beside Rust in {mode} mode, in steps a second");
        let running = workloads::start(sateen, mode)?;
        let job = running.connect("trainer")?;
        workloads::fill(&job, &workloads::table(&job)?, ROWS)?;
        drop(job);
        take_turns(&running, "sparse, Zipf", &workloads::zipf_batches())?;
        take_turns(&running, "sparse, uniform", &workloads::uniform_batches(ROWS))?;
    }
    Ok(())
}

fn take_turns(running: &Running, name: &str, batches: &[Vec<u64>]) -> Result<()> {
    let gradients = gradient(BATCH * DIM);
    fs::write(running.home().join("ids"), bytemuck::cast_slice(&batches.concat()))?;
    fs::write(running.home().join("gradients"), bytemuck::cast_slice(&gradients))?;
    let mut python = Command::new("python")
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/bench/sparse.py"), &DIM.to_string()])
        .current_dir(running.home())
        .env(var::HOME, running.home())
        .envs([(var::JOB, NAME), (var::GROUP, "trainer"), (var::INSTANCE, "0")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut ask, answers) = python.stdin.take().zip(python.stdout.take()).context("no pipes")?;
    let mut answers = BufReader::new(answers).lines();

    let mut round = || {
        let job = running.connect("trainer")?;
        let table = workloads::table(&job)?;
        let rust = window(workloads::sparse_step(&job, &table, batches, &gradients))?;
        job.close()?;
        writeln!(ask)?;
        let python: f64 = answers.next().context("Python has failed")??.parse()?;
        anyhow::Ok([rust, python, python / rust])
    };
    round()?;
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    drop(ask);
    ensure!(python.wait()?.success(), "Python has failed");

    let [rust, python, Spread { median, least, most }] =
        [0, 1, 2].map(|column| Spread::of(rounds.iter().map(|round| round[column]).collect()));
    println!(
        "  {name:<18} Rust {:4.0}  Python {:4.0}  ratio {median:.2} ({least:.2} to {most:.2})",
        rust.median, python.median
    );
    Ok(())
}
