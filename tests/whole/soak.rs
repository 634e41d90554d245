//! A long run of scaling, swaps, kills and checkpoints, which must count exactly and leak nothing.
//!
//! It runs a sync job, whose trainers look ahead, and an async one. Each has a follower.
//!
//! The first server and the first trainer are never killed, and the master only in the first rounds, so
//! that a leak in any of them has time to show. Those that are killed are new in each round, since an
//! instance that dies again and again waits up to 30 s for its restart.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use sateen_client::{Ahead, Init, Job, Table};

use crate::data::checkpoints::tensor;
use crate::harness::http::Ui;
use crate::harness::{App, REPLICATED, SGD, Site, process, until};
use crate::plugin::optimizers::FAULTY;

const ROWS: u64 = 200_000;
const DIM: usize = 16;
/// Each step counts in the next so many rows.
const WINDOW: u64 = 2000;
const DENSE_VALUES: usize = 20_000;
/// With nine commands each, so many rounds fill the 512 answers that a master keeps.
const FILLING_ROUNDS: usize = 57;
const MIB: f64 = (1 << 20) as f64;

/// It is the job's trainer, and does nothing outside one. The mean of all trainers' gradients is -1, unless
/// one is lost or applied twice.
#[test]
#[ignore = "is started by the soak"]
fn trainer() -> Result<(), sateen_client::Error> {
    let Ok(job) = Job::connect() else { return Ok(()) };
    let table = job.table("counts", DIM, "default", Init::Zeros)?;
    let dense = job.dense("steps", &[DENSE_VALUES], &[0.0; DENSE_VALUES], "default")?;
    let window = |step: u64| Vec::from_iter((0..WINDOW).map(|it| (step * WINDOW + it) % ROWS));
    if !job.is_sync() {
        return count_alone(&job, &table);
    }
    // The first window is also read with each later one, so look-ahead must find what has changed.
    let ahead = |step| Ahead::new(vec![(table.clone(), window(step)), (table.clone(), window(0))]);
    let mut next = ahead(job.current_step()?)?;
    while !job.is_leaving() {
        let step = job.current_step()?;
        let (ids, count) = (window(step), (step / (ROWS / WINDOW)) as f32);
        let counts = [count, step.div_ceil(ROWS / WINDOW) as f32];
        for (lookup, count) in next.lookups()?.iter_mut().zip(counts) {
            lookup.start()?;
            if lookup.wait()?.iter().any(|&it| it != count) {
                job.give_up(&format!("a row is not {count} in step {step}"))?;
            }
        }
        next = ahead(step + 1)?;
        table.push(&ids, &[-1.0; WINDOW as usize * DIM])?;
        dense.push(&[-1.0; DENSE_VALUES])?;
        job.step()?;
        job.report(&[("count", count.into())])?;
    }
    Ok(())
}

/// In async mode each trainer counts in rows of its own, and must read just what it has pushed.
fn count_alone(job: &Job, table: &Table) -> Result<(), sateen_client::Error> {
    let ids = Vec::from_iter((0..WINDOW).map(|it| u64::from(job.instance()) * WINDOW + it));
    // A trainer that was killed has left a part of its last push.
    table.assign(&ids, &[0.0; WINDOW as usize * DIM])?;
    for count in (0..).take_while(|_| !job.is_leaving()) {
        if table.pull(&ids)?.iter().any(|&it| it != count as f32) {
            job.give_up(&format!("a row is not {count}"))?;
        }
        table.push(&ids, &[-1.0; WINDOW as usize * DIM])?;
        job.step()?;
    }
    Ok(())
}

/// It follows the job, and does nothing outside one. In sync mode, all that it sees is of one step.
#[test]
#[ignore = "is started by the soak"]
fn follower() -> Result<(), sateen_client::Error> {
    let Ok(job) = Job::connect() else { return Ok(()) };
    let model = sateen_client::follow("job")?;
    loop {
        model.wait_for_step(model.step() + 1, Duration::MAX)?;
        let seen = model.snapshot();
        let (step, Ok(row)) = (seen.step(), seen.pull("counts", &[0])) else { continue };
        let steps = seen.dense("steps")?[DENSE_VALUES - 1];
        if job.is_sync()
            && [row[0], steps] != [step.div_ceil(ROWS / WINDOW), step].map(|it| it as f32)
        {
            job.give_up(&format!("the follower has {row:?} and {steps} at step {step}"))?;
        }
    }
}

fn disturb(site: &Site, job: &App<'_>, kills_master: bool) {
    let rollbacks = || job.status()["plugin_usage"]["optimizers.default"]["faults"].as_u64();
    let command = |line: &str| {
        site.sateen(line).succeeds();
        job.await_steps();
    };
    let kill = |container: &str| {
        job.kill(container);
        job.recovered();
        job.await_steps();
    };
    command("scale job servers=4");
    command("swap job default mine.wasm --param fault=none");
    kill("servers/3");
    command("scale job workers=3");
    command("checkpoint save job checkpoints");
    command("swap job default sgd --param lr=1");
    kill("workers/2");
    let before = rollbacks();
    command("swap job default mine.wasm --param fault=trap --param at=2");
    until("the rollback", || rollbacks() > before);
    if kills_master {
        job.replace_master();
    }
    command("scale job servers=3");
    kill("servers/2");
    command("scale job servers=2");
    command("scale job workers=2");
}

fn bytes_in(path: &Path) -> u64 {
    let own = path.symlink_metadata().map_or(0, |it| it.len());
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    own + entries.map(|it| bytes_in(&it.path())).sum::<u64>()
}

/// Each with the noise that is allowed it.
fn measure(site: &Site, job: &App<'_>, ui: &Ui) -> BTreeMap<String, (f64, f64)> {
    let mut all = BTreeMap::new();
    let mut add = |name: &str, pids: &[u32]| {
        let resident = |pid: &u32| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.split("RssAnon:").nth(1)?.split_whitespace().next()?.parse::<f64>().ok()
        };
        let files = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten();
        let (memory, many) =
            (pids.iter().filter_map(resident).sum::<f64>() / 1024.0, pids.len() as f64);
        all.insert(format!("memory of {name}, MiB"), (memory, 2.0 + memory / 10.0));
        all.insert(format!("open files of {name}"), (files.count() as f64, 2.0 + many / 4.0));
    };
    add("the master", &[job.master_pid()]);
    add("servers/0", &[job.pid("servers/0")]);
    add("workers/0", &[job.pid("workers/0")]);
    add("the follower", &[job.pid("follower/0")]);
    add("the dashboard", &[ui.process.id()]);
    add("all", &process::under(site.home().path()));
    // The master keeps little, so a small leak must show.
    all.entry("memory of the master, MiB".into()).and_modify(|it| it.1 = 0.5);
    // The events and the history grow until they rotate, at 64 MiB each.
    all.insert("disk of the state, MiB".into(), (bytes_in(site.home().path()) as f64 / MIB, 2.0));
    // One of 14 MiB may be under way.
    let saved = bytes_in(&site.path("checkpoints")) as f64 / MIB;
    all.insert("disk of the checkpoints, MiB".into(), (saved, 16.0));
    all
}

#[test]
#[ignore = "takes 20 minutes, or SOAK_MINUTES"]
fn counts_stay_exact_and_nothing_grows_in_sync_mode() {
    soak("sync");
}

#[test]
#[ignore = "takes 20 minutes, or SOAK_MINUTES"]
fn counts_stay_exact_and_nothing_grows_in_async_mode() {
    soak("async");
}

fn soak(mode: &str) {
    let minutes: f64 = env::var("SOAK_MINUTES").map_or(20.0, |it| it.parse().unwrap());
    let program = |name| {
        format!(
            "[{:?}, '--ignored', '--exact', 'whole::soak::{name}', '--nocapture']",
            env::current_exe().unwrap()
        )
    };
    let (site, length) = (Site::new(), Duration::from_secs_f64(minutes * 60.0));
    site.copy(FAULTY, "mine.wasm");
    let job = site.app(&format!(
        "{SGD}\n{REPLICATED}
        servers.instances = 2
        servers.memory = '256MiB'
        checkpoint = {{ dir = 'checkpoints', every = '5s', keep = 2 }}
        logs = {{ file_size = '1MiB', files = 2 }}
        handlers.deadline = {{ plugin = 'abort-on-timeout', params = {{ after = '60s' }} }}
        training.mode = '{mode}'
        groups.follower = {{ command = {}, max_restarts = 0 }}
        [groups.workers]
        command = {}
        instances = 2
        trainer = true
        memory = '128MiB'
        max_restarts = 1000000",
        program("follower"),
        program("trainer")
    ));
    let ui = site.ui("job");
    job.await_steps();
    // The last master reads its answers into a compact heap, and replaces them all before the second quarter.
    let quarters = [FILLING_ROUNDS, 0, 0, 0].map(|kills| {
        let (began, mut rounds) = (Instant::now(), Vec::new());
        while rounds.len() <= 2 * kills || began.elapsed() < length / 4 {
            disturb(&site, &job, rounds.len() < kills);
            let _ = (ui.metrics(), ui.get("/api/events?after=1000000000"), ui.get("/page/curves"));
            rounds.push(measure(&site, &job, &ui));
        }
        rounds
    });
    job.once("a fresh follower", |it| {
        it["followers"]
            .as_object()
            .unwrap()
            .values()
            .any(|it| it["age_seconds"].as_f64() < Some(1.0))
    });
    assert_eq!(
        [&job.instance("servers/0")["restarts"], &job.instance("workers/0")["restarts"]],
        [0, 0]
    );
    site.sateen("stop job").succeeds();

    let steps = site.json("checkpoint inspect checkpoints")["step"].as_u64().unwrap();
    site.sateen("checkpoint export checkpoints model").succeeds();
    let model = fs::read(site.path("model")).unwrap();
    let count = |row: u64| [(steps * WINDOW).saturating_sub(row).div_ceil(ROWS) as f32; DIM];
    if mode == "sync" {
        assert_eq!(steps, job.step());
        assert!(tensor::<f32>(&model, "steps").2 == [steps as f32; DENSE_VALUES]);
        assert!(
            tensor::<f32>(&model, "counts.weight").2 == Vec::from_iter((0..ROWS).flat_map(count))
        );
    }
    assert_eq!(job.status()["state"], "stopped");
    assert!(job.events("job-rewound").is_empty() && job.events("checkpoint-failed").is_empty());
    println!("{mode} mode: {steps} steps, with every count exact");
    for kind in [
        "scale-finished",
        "plugin-swapped",
        "plugin-rolled-back",
        "failover",
        "master-changed",
        "checkpoint-saved",
    ] {
        println!("{:>6} {kind}", job.events(kind).len());
    }

    println!("{:32}{:>32}", "", "median of each quarter");
    let mut growing = Vec::new();
    for name in quarters[1][0].keys() {
        let medians = quarters.each_ref().map(|rounds| {
            let mut all = Vec::from_iter(rounds.iter().map(|it| it[name]));
            all.sort_by(|a, b| a.0.total_cmp(&b.0));
            all[all.len() / 2]
        });
        println!("{name:32}{}", String::from_iter(medians.map(|it| format!("{:8.1}", it.0))));
        let [_, (early, noise), _, (late, _)] = medians;
        growing.extend((late > early + noise).then_some(name));
    }
    assert!(growing.is_empty(), "these grow: {growing:?}");
}
