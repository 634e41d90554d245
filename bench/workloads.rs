//! The sparse, dense and small workloads, through the client, loopback TCP and a real server.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use sateen_client::{Init, Job, Table};

use crate::job::Running;
use crate::timing::{SEED, Spread, gradient, rate};

pub(crate) const DENSE: usize = 4_194_304;
pub(crate) const ROWS: u64 = 1_000_000;
pub(crate) const DIM: usize = 16;
pub(crate) const BATCH: usize = 16_384;
const BATCHES: usize = 128;
const ZIPF_EXPONENT: f64 = 1.1;
const ADAGRAD_LR: f32 = 0.05;
const ADAGRAD_INITIAL: f32 = 0.1;
const ADAM_LR: f32 = 0.001;

/// A job of one server, with a place for one trainer.
pub(crate) fn start(sateen: &Path, mode: &str) -> Result<Running> {
    start_with(sateen, mode, "")
}

/// `more` are dotted keys for the job file.
pub(crate) fn start_with(sateen: &Path, mode: &str, more: &str) -> Result<Running> {
    let settings = format!(
        r#"training.mode = "{mode}"
        optimizers.sparse = {{ plugin = "adagrad", params = {{ lr = {ADAGRAD_LR}, initial_accumulator_value = {ADAGRAD_INITIAL} }} }}
        optimizers.dense = {{ plugin = "adam", params = {{ lr = {ADAM_LR} }} }}"#
    );
    // The container only keeps the trainer's place, for as long as this process lives.
    let keeper = format!("['tail', '--pid={}', '-f', '/dev/null']", std::process::id());
    let group = format!("groups.trainer = {{ trainer = true, command = {keeper} }}");
    Running::start(sateen, &format!("{settings}\n{more}\n{group}"))
}

pub(crate) fn table(job: &Job) -> Result<Table> {
    Ok(job.table("sparse", DIM, "sparse", Init::Normal { std: 0.01 })?)
}

/// A step pulls and pushes the next batch.
pub(crate) fn sparse_step(
    job: &Job,
    table: &Table,
    batches: &[Vec<u64>],
    gradients: &[f32],
) -> impl FnMut() -> Result<()> {
    let (mut batches, mut rows) = (batches.iter().cycle(), vec![0.0; gradients.len()]);
    move || {
        let ids = batches.next().map_or(&[][..], Vec::as_slice);
        table.pull_into(ids, &mut rows)?;
        table.push(ids, gradients)?;
        Ok(job.step()?)
    }
}

pub(crate) fn run(sateen: &Path, mode: &str) -> Result<()> {
    let running = start(sateen, mode)?;
    let job = running.connect("trainer")?;
    let memory = || {
        let bytes = running.status()?["groups"]["servers"]["instances"][0]["memory_bytes"].as_u64();
        bytes.context("the server is not running")
    };
    println!("One trainer and one server in {mode} mode, in steps a second");

    let table = table(&job)?;
    let empty = memory()?;
    fill(&job, &table, ROWS)?;
    let bytes = (memory()? - empty) / ROWS;

    let (zipf, gradients) = (zipf_batches(), gradient(BATCH * DIM));
    check_adagrad(&job, &table, &zipf[0], &gradients)?;
    for (name, batches) in [("sparse, Zipf", zipf), ("sparse, uniform", uniform_batches(ROWS))] {
        show(name, &rate(sparse_step(&job, &table, &batches, &gradients))?);
    }
    show("dense", &dense(&job)?);

    let (mut row, mut index) = ([0.0; DIM], 0);
    let small = rate(|| {
        index = (index + 1) % ROWS;
        Ok(table.pull_into(&[spread(index)], &mut row)?)
    })?;
    show("one row", &small);
    println!("  a row takes {bytes} bytes of the server's memory");
    Ok(())
}

fn show(name: &str, Spread { median, least, most }: &Spread) {
    println!("  {name:<18} {median:8.0}  ({least:.0} to {most:.0}; {:.0} µs a step)", 1e6 / median);
}

/// Maps row numbers one to one onto ids all over the 63-bit space.
fn spread(index: u64) -> u64 {
    (index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) & (u64::MAX >> 1)
}

/// A gradient of zero stores a row, and leaves it and its slot as they began.
pub(crate) fn fill(job: &Job, table: &Table, rows: u64) -> Result<()> {
    for ids in (0..rows).map(spread).collect::<Vec<_>>().chunks(BATCH) {
        table.push(ids, &vec![0.0; ids.len() * DIM])?;
        job.step()?;
    }
    ensure!(table.rows()? == rows, "the table lacks rows");
    Ok(())
}

fn batches(mut index: impl FnMut() -> u64) -> Vec<Vec<u64>> {
    (0..BATCHES).map(|_| (0..BATCH).map(|_| spread(index())).collect()).collect()
}

pub(crate) fn uniform_batches(rows: u64) -> Vec<Vec<u64>> {
    let mut random = fastrand::Rng::with_seed(SEED);
    batches(|| random.u64(..rows))
}

/// The ranks are scattered over the table.
pub(crate) fn zipf_batches() -> Vec<Vec<u64>> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut by_rank: Vec<u64> = (0..ROWS).collect();
    random.shuffle(&mut by_rank);
    let mut total = 0.0;
    let add = |rank: u64| {
        total += (rank as f64).powf(-ZIPF_EXPONENT);
        total
    };
    let cumulative: Vec<f64> = (1..=ROWS).map(add).collect();
    batches(|| {
        let draw = random.f64() * total;
        by_rank[cumulative.partition_point(|&sum| sum < draw)]
    })
}

/// Fails unless a push makes Adagrad's first step with the summed gradients.
fn check_adagrad(job: &Job, table: &Table, ids: &[u64], gradients: &[f32]) -> Result<()> {
    let before = table.pull(ids)?;
    table.push(ids, gradients)?;
    job.step()?;
    let after = table.pull(ids)?;
    let cell = |place: usize| (ids[place / DIM], place % DIM);
    let mut sums: HashMap<(u64, usize), f32> = HashMap::new();
    gradients
        .iter()
        .enumerate()
        .for_each(|(place, gradient)| *sums.entry(cell(place)).or_default() += gradient);
    let is_right = |place: usize| {
        let sum = sums[&cell(place)];
        let expected = -ADAGRAD_LR * sum / (ADAGRAD_INITIAL + sum * sum).sqrt();
        (after[place] - before[place] - expected).abs() < 1e-5
    };
    ensure!((0..after.len()).all(is_right), "the server did not apply Adagrad");
    Ok(())
}

fn dense(job: &Job) -> Result<Spread> {
    let (gradients, mut values) = (gradient(DENSE), vec![0.0; DENSE]);
    let tensor = job.dense("dense", &[DENSE], &values, "dense")?;
    let step = |values: &mut [f32]| {
        tensor.push(&gradients)?;
        job.step()?;
        anyhow::Ok(tensor.pull_into(values)?)
    };
    step(&mut values)?;
    // Near zero, epsilon shows.
    let mut clear = values.iter().zip(&gradients).filter(|(_, gradient)| gradient.abs() > 1e-3);
    ensure!(
        clear.all(|(value, gradient)| (value + ADAM_LR * gradient.signum()).abs() < 2e-6),
        "the server did not apply Adam"
    );
    rate(|| step(&mut values))
}
