//! What the default checkpoints cost a job over ten minutes.
//!
//! Two runs differ by more than the saves cost. So each save is compared with the minute around it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::job::{NAME, Running};
use crate::timing::gradient;
use crate::workloads::{self, BATCH, DIM, ROWS};

const CLICKS: &str = include_str!("../examples/clicks/job.toml");
/// Two saves, and the time after the second that it is compared with.
const RUN: Duration = Duration::from_secs(635);
const SAMPLE_EVERY: Duration = Duration::from_millis(100);
/// A save lies within these seconds around its event. The calm ones are on both sides of them.
const SAVE: [f64; 2] = [-4.0, 1.0];
const CALM: f64 = 25.0;

pub(crate) fn cost(sateen: &Path) -> Result<()> {
    println!("The default checkpoints, over {} s", RUN.as_secs());
    let file = CLICKS
        .replace("name = \"clicks\"", "")
        .replace("\"--epochs\", \"2\"", "\"--epochs\", \"100000\"");
    watch("the click example", &Running::start(sateen, &file)?)?;

    let running = workloads::start(sateen, "sync")?;
    let job = running.connect("trainer")?;
    let table = workloads::table(&job)?;
    workloads::fill(&job, &table, ROWS)?;
    let (batches, gradients) = (workloads::uniform_batches(ROWS), gradient(BATCH * DIM));
    let (mut step, is_over) =
        (workloads::sparse_step(&job, &table, &batches, &gradients), AtomicBool::new(false));
    thread::scope(|scope| {
        let watched =
            scope.spawn(|| (watch("sparse, uniform", &running), is_over.store(true, Relaxed)).0);
        while !is_over.load(Relaxed) {
            step()?;
        }
        watched.join().map_err(|_| anyhow!("the watcher has panicked"))?
    })
}

fn watch(name: &str, running: &Running) -> Result<()> {
    let reader = sateen_client::Job::connect_at(running.home(), NAME, None)?;
    let (began, mut samples) = (SystemTime::now(), Vec::new());
    while began.elapsed()? < RUN {
        let step = reader.current_step()? as f64;
        samples.push((began.elapsed()?.as_secs_f64(), step));
        thread::sleep(SAMPLE_EVERY);
    }
    // The seconds and the steps between two times.
    let span = |from: f64, to: f64| {
        let at = |time| samples[samples.partition_point(|it| it.0 < time).min(samples.len() - 1)];
        (at(to).0 - at(from).0, at(to).1 - at(from).1)
    };
    let (seconds, steps) = span(0.0, RUN.as_secs_f64());
    println!("  {name}, at {:.0} steps a second", steps / seconds);
    let mut lost = Vec::new();
    for saved in saves(running)? {
        let saved = saved.duration_since(began)?.as_secs_f64();
        let [from, to] = SAVE.map(|offset| saved + offset);
        let (before, during, after) =
            (span(from - CALM, from), span(from, to), span(to, to + CALM));
        let calm_rate = (before.1 + after.1) / (before.0 + after.0);
        lost.push(during.0 - during.1 / calm_rate);
    }
    ensure!(lost.len() == 2, "{} checkpoints were saved", lost.len());
    println!(
        "    the saves cost {lost:.2?} s of training: {:.2}% of ten minutes",
        lost.iter().sum::<f64>() / 6.0
    );
    Ok(())
}

fn saves(running: &Running) -> Result<Vec<SystemTime>> {
    let events = running.sateen(&["events", NAME, "--json"])?;
    let events = serde_json::Deserializer::from_slice(&events)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>()?;
    let time =
        |event: &Value| Ok(humantime::parse_rfc3339(event["time"].as_str().context("no time")?)?);
    events.iter().filter(|event| event["kind"] == "checkpoint-saved").map(time).collect()
}
