//! Groups whose processes something else starts, and jobs of servers alone.

use std::thread;

use sateen_client::{Error, Init, Job};
use serde_json::json;

use crate::harness::process::{self, Signal};
use crate::harness::{App, IDLE, SGD, Site, assert_contains, eventually, until};

pub(crate) fn start<'a>(site: &'a Site, trainers: u32, settings: &str) -> App<'a> {
    site.app(&format!(
        "{SGD}\ncheckpoint.dir = 'checkpoints'\n{settings}
        groups.workers = {{ attached = true, trainer = true, instances = {trainers} }}"
    ))
}

/// Takes a step that adds `amount` to a count.
pub(crate) fn count(job: &Job, amount: f32) -> Result<(), Error> {
    job.table("count", 1, "default", Init::Zeros)?.push(&[0], &[-amount])?;
    job.step()
}

pub(crate) fn counted(job: &Job) -> f32 {
    job.table("count", 1, "default", Init::Zeros).unwrap().pull(&[0]).unwrap()[0]
}

/// Waits until the job refuses this process for the given reason.
#[track_caller]
pub(crate) fn until_refused(job: &Job, reason: &str) {
    until(reason, || job.first_step().is_err_and(|error| error.to_string().contains(reason)));
    assert!(count(job, 1000.0).is_err());
}

#[test]
fn the_job_waits_for_its_processes_and_completes_when_they_close() {
    let site = Site::new();
    let app = start(&site, 2, "");
    app.pending_for("workers/1", "waits for a process to attach");
    until("the job to run", || app.status()["state"] == "running");
    let trainers = ["workers/0", "workers/1"].map(|it| app.attach(it).unwrap());
    assert_eq!(app.column("workers", "pid"), json!([std::process::id(), std::process::id()]));
    thread::scope(|scope| {
        trainers.iter().for_each(|it| _ = scope.spawn(|| count(it, 2.0).unwrap()))
    });
    app.replace_master();
    thread::scope(|scope| {
        trainers.iter().for_each(|it| _ = scope.spawn(|| count(it, 2.0).unwrap()))
    });
    assert_eq!(counted(&trainers[0]), 4.0);
    trainers.iter().for_each(|it| it.close().unwrap());
    app.wait().succeeds();
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 2);
}

#[test]
fn a_wrong_place_is_refused_with_the_reason() {
    let site = Site::new();
    let app = start(&site, 1, &format!("groups.launched = {{ {IDLE} }}"));
    for (place, reason) in
        [("workers/1", "1"), ("worker/0", "`workers`"), ("launched/0", "`attached = true`")]
    {
        assert!(
            matches!(app.attach(place), Err(Error::Invalid(why)) if why.contains(reason)),
            "{place}"
        );
    }
    site.write("job.toml", "name = 'x'\ngroups.g = { attached = true, command = ['true'] }");
    site.sateen("check job.toml")
        .exits(2, "`groups.g.command` has no meaning in an attached group");
}

#[test]
fn a_new_process_fences_the_old_one_and_takes_back_its_open_step() {
    let site = Site::new();
    let app = start(&site, 2, "");
    let (old, other) = (app.attach("workers/0").unwrap(), app.attach("workers/1").unwrap());
    let new = thread::scope(|scope| {
        let ended = scope.spawn(|| count(&old, 1000.0));
        // An amendment closes only once the first trainer has ended its step.
        other.table("gone", 1, "default", Init::Zeros).unwrap();
        other.drop("gone").unwrap();
        let new = app.attach("workers/0").unwrap();
        assert!(ended.join().unwrap().is_err());
        new
    });
    until_refused(&old, "workers/0 was replaced by process");
    assert_eq!(new.current_step(), Ok(0));
    thread::scope(|scope| [&new, &other].map(|it| scope.spawn(|| count(it, 2.0).unwrap())).len());
    assert_eq!(counted(&new), 2.0);
    assert_eq!(app.instance("workers/0")["restarts"], 1);
}

#[test]
fn a_process_that_fails_is_awaited_again_up_to_the_groups_limit() {
    let site = Site::new();
    let app = site.app("groups.g = { attached = true, max_restarts = 1 }");
    drop(app.attach("g/0").unwrap());
    assert_contains(&app.pending_for("g/0", "attach")["exit"], "dropped its connection");
    app.attach("g/0").unwrap().close_failed("ran out of data").unwrap();
    app.wait().exits(1, "g/0 failed 2 times; last, it ran out of data");
}

#[test]
fn a_rewind_tells_the_process_to_restart() {
    let site = Site::new();
    let app = start(&site, 1, "");
    let old = app.attach("workers/0").unwrap();
    count(&old, 1.0).unwrap();
    old.save(None).unwrap();
    count(&old, 1.0).unwrap();
    process::signal(app.pid("servers/0"), Signal::KILL);
    until_refused(&old, "the job goes back to a checkpoint; restart this process");
    let new = app.attach("workers/0").unwrap();
    assert_eq!((new.current_step(), counted(&new)), (Ok(1), 1.0));
}

#[test]
fn a_group_is_scaled_and_a_stop_saves_and_lets_its_processes_go() {
    let site = Site::new();
    let app = start(&site, 1, "training.mode = 'async'");
    let (first, scale) = (app.attach("workers/0").unwrap(), site.spawn("scale job workers=2"));
    let second = eventually("the new place", || app.attach("workers/1").ok());
    crate::harness::Outcome::of(scale).succeeds();
    count(&first, 1.0).and(count(&second, 1.0)).unwrap();
    assert_contains(site.sateen("stop job").succeeds(), "checkpoint: ");
    until("the refusal", || count(&first, 1.0).is_err());
    assert_eq!(app.instance("workers/0")["exit"], "was let go, since the job is ending");
}

#[test]
fn a_job_of_servers_alone_serves_a_checkpoint_until_it_is_stopped() {
    let site = Site::new();
    let app = start(&site, 1, "");
    let trainer = app.attach("workers/0").unwrap();
    count(&trainer, 3.0).and(trainer.close()).unwrap();
    app.wait().succeeds();

    let alone = format!("{SGD}\ncheckpoint.dir = 'checkpoints'\n[servers]");
    let app = site.app_with("--resume checkpoints", &alone);
    assert_eq!(counted(&app.reader()), 3.0);
    site.sateen("scale job servers=2").succeeds();
    assert_eq!(app.status()["state"], "running");
    let table = |job: &Job| job.table("count", 1, "default", Init::Zeros).unwrap();
    table(&app.reader()).warm_start(&[5], &[7.0]).unwrap();
    assert_contains(site.sateen("stop job").succeeds(), "stopped");
    let app = site.app_with("--resume checkpoints", &alone);
    let reader = app.reader();
    assert_eq!(table(&reader).pull(&[0, 5]).unwrap(), [3.0, 7.0]);
}

#[test]
fn periodic_saves_have_what_readers_store_in_a_job_without_trainers() {
    let site = Site::new();
    let first = site.start(1, 1, &[SGD]);
    count(&first.trainer(0), 3.0).unwrap();
    first.complete();
    let alone = format!("{SGD}\ncheckpoint = {{ dir = 'checkpoints', every = '1s' }}\n[servers]");
    let app = site.app_with("--resume checkpoints", &alone);
    let table = app.reader().table("count", 1, "default", Init::Zeros).unwrap();
    table.warm_start(&[5], &[7.0]).unwrap();
    until("a save", || !app.events("checkpoint-saved").is_empty());
    assert_eq!(
        sateen_client::open(site.path("checkpoints"))
            .unwrap()
            .snapshot()
            .pull("count", &[5])
            .unwrap(),
        [7.0]
    );
}
