//! A model that follows its job.

use std::collections::BTreeMap;
use std::thread;

use sateen_client::{Address, Dtype, Error, Init, Job, Model, ModelOptions, Snapshot};
use sateen_model::{Feed, FeedCursor, ShardId};
use sateen_wire::{Link, ServerStub, block_on};

use crate::data::checkpoints::ADAM;
use crate::data::parameters::MODES;
use crate::data::protocol::addresses;
use crate::data::tables::{FEW_SHARDS, churn_until, count, options, zeros};
use crate::harness::process::{self, Signal};
use crate::harness::{PATIENCE, REPLICATED, Running, SGD, Site, assert_contains, until};
use crate::tools::figures::beside;

/// So that slices lie on several shards.
const DENSE: usize = 5 * 8192;

fn follow_with(site: &Site, options: &ModelOptions) -> Result<Model, Error> {
    options.follow(&Address::Within(site.home().path().into(), "job".into()))
}

fn follow(site: &Site) -> Model {
    follow_with(site, &ModelOptions::default()).unwrap()
}

#[track_caller]
fn at_step(model: &Model, step: u64) -> Snapshot {
    assert_eq!(model.wait_for_step(step, PATIENCE), Ok(step), "{:?}", model.problem());
    model.snapshot()
}

/// The bits of every stored row and of every dense tensor, by name and id.
pub(crate) fn contents(snapshot: &Snapshot) -> BTreeMap<(String, u64), Vec<u32>> {
    let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|it| it.to_bits()));
    let mut all = BTreeMap::new();
    for table in snapshot.tables() {
        for id in snapshot.ids(table).unwrap().flatten() {
            all.insert((table.into(), id), bits(&snapshot.pull(table, &[id]).unwrap()));
        }
    }
    let dense = |(name, _): (&str, _)| ((name.into(), 0), bits(snapshot.dense(name).unwrap()));
    all.into_iter().chain(snapshot.tensors().map(dense)).collect()
}

fn saved(site: &Site) -> BTreeMap<(String, u64), Vec<u32>> {
    contents(&sateen_client::open(site.path("checkpoints")).unwrap().snapshot())
}

/// Adds 1 to 200 rows of two tables, and to a dense tensor.
fn count_all(trainer: &Job) -> Result<(), Error> {
    let ids = Vec::from_iter(0..200);
    for name in ["a", "b"] {
        trainer.table(name, 2, "default", Init::Zeros)?.push(&ids, &[-1.0; 400])?;
    }
    trainer.dense("d", &[DENSE], &[0.0; DENSE], "default")?.push(&[-1.0; DENSE])?;
    trainer.step()
}

#[track_caller]
fn assert_whole(snapshot: &Snapshot) {
    let (ids, step) = (Vec::from_iter(0..200), snapshot.step() as f32);
    // Before its first step, a job may have opened only some parameters.
    let rows = ["a", "b"].map(|it| snapshot.pull(it, &ids));
    for values in rows.into_iter().chain([snapshot.dense("d").map(<[_]>::to_vec)]) {
        let values = values.or_else(|error| if step == 0.0 { Ok(Vec::new()) } else { Err(error) });
        assert_eq!(values.unwrap().iter().find(|it| **it != step), None, "in step {step}");
    }
}

fn count_during(job: &Running<'_>, model: &Model, disturb: impl FnOnce()) {
    let trainer = job.trainer(0);
    beside(|| count_all(&trainer).unwrap(), || watch_during(model, disturb));
}

/// Runs `disturb` while two threads check every state that they see.
fn watch_during(model: &Model, disturb: impl FnOnce()) {
    let watcher = || {
        let mut old = model.snapshot();
        move || {
            [&model.snapshot(), &old].into_iter().for_each(assert_whole);
            if fastrand::u8(..) == 0 {
                old = model.snapshot();
            }
            thread::yield_now();
        }
    };
    beside(watcher(), || beside(watcher(), disturb));
}

#[test]
fn a_counting_job_shows_only_whole_steps_through_every_disturbance() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, "servers.shards = 16"]);
    let model = follow(&site);
    let goes_on = || {
        let step = job.step() + 3;
        assert!(model.wait_for_step(step, PATIENCE).unwrap() >= step, "{:?}", model.problem());
    };
    count_during(&job, &model, || {
        for command in
            ["checkpoint save job checkpoints", "scale job servers=4", "scale job servers=3"]
        {
            goes_on();
            site.sateen(command).succeeds();
        }
        site.sateen("swap job default sgd --param lr=1 --param weight_decay=0").succeeds();
        job.kill("servers/1");
        goes_on();
        job.recovered();
        let step = job.step();
        job.without_master(|| assert!(model.wait_for_step(step + 20, PATIENCE).unwrap() > step));
        goes_on();
    });
    watch_during(&model, || {
        let pids = [0, 1, 2].map(|it| job.pid(&format!("servers/{it}")));
        pids.into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
        let step = job.rewound(1)["step"].as_u64().unwrap();
        until("the follower to go back", || model.step() == step);
    });
    count_during(&job, &model, goes_on);
    job.complete();
    until("the job's end", || model.problem().is_some_and(|it| it.contains("not running")));
    assert_whole(&model.snapshot());
    assert!(contents(&model.snapshot()) == saved(&site));
}

#[test]
fn evictions_deletions_and_unseen_ids_are_as_in_the_job_in_every_mode() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[ADAM, FEW_SHARDS, mode]);
        let (trainer, model, ids) = (job.trainer(0), follow(&site), Vec::from_iter(0..150));
        for step in (3..30).step_by(3) {
            churn_until(&trainer, step - 1);
            let tables = trainer.tables().unwrap();
            tables.iter().for_each(|table| table.delete(&ids[..step as usize]).unwrap());
            trainer.step().unwrap();
            let snapshot = at_step(&model, step);
            for table in &tables {
                assert_eq!(snapshot.pull(table.name(), &ids), table.pull(&ids));
                assert_eq!(snapshot.contains(table.name(), &ids), table.contains(&ids));
                assert_eq!(snapshot.rows(table.name()), table.rows());
            }
            assert_eq!(snapshot.tables().count(), 3);
        }
        trainer.drop("aged").unwrap();
        zeros(&trainer, "aged", 2, options()).warm_start(&[5], &[1.0, 2.0]).unwrap();
        trainer.drop("both").unwrap();
        assert!(model.refresh().unwrap());
        assert_eq!(model.snapshot().pull("aged", &[5, 6]).unwrap(), [1.0, 2.0, 0.0, 0.0]);
        assert_contains(model.snapshot().dim("both").unwrap_err(), "no table `both`");
    }
}

#[test]
fn it_outlives_its_job_says_how_old_it_is_and_takes_up_the_next_run() {
    let site = Site::new();
    assert_contains(follow_with(&site, &ModelOptions::default()).err().unwrap(), "`job`");
    let job = site.start(2, 1, &[SGD]);
    let (trainer, model) = (job.trainer(0), follow(&site));
    (0..3).for_each(|_| count_all(&trainer).unwrap());
    let old = at_step(&model, 3);
    assert_eq!(model.problem(), None);
    job.complete();
    until("the job's end", || model.problem().is_some());
    let age = model.age();
    until("it to age", || model.age() > age);
    assert_whole(&at_step(&model, 3));

    let late = follow(&site);
    assert!(late.checkpoint().is_some() && contents(&late.snapshot()) == saved(&site));
    let job = site.start(1, 1, &[SGD, "servers.shards = 3", "training.seed = 5"]);
    let trainer = job.trainer(0);
    let table = trainer.table("a", 3, "default", Init::Normal { std: 1.0 }).unwrap();
    until("the new run", || model.problem().is_some_and(|it| it.to_string().contains("afresh")));
    assert_whole(&at_step(&model, 3));
    count(&trainer, &table, &[7]).unwrap();
    for model in [model, late] {
        until("the next run", || model.step() == 1);
        assert_eq!(model.snapshot().pull("a", &[1, 7]), table.pull(&[1, 7]));
        assert_eq!((model.snapshot().tables().count(), model.problem()), (1, None));
    }
    assert_whole(&old);
}

#[test]
fn a_ticket_follows_to_the_last_step_and_into_the_run_that_a_new_ticket_is_for() {
    let site = Site::new();
    let start = |flags: &str| {
        let job = site.start_with(flags, 2, 1, &[SGD, "cluster.listen = '127.0.0.1'"]);
        site.sateen("ticket job ticket").succeeds();
        job
    };
    let job = start("");
    let model = ModelOptions::default().follow(&Address::Ticket(site.path("ticket"))).unwrap();
    count_all(&job.trainer(0)).unwrap();
    job.complete();
    assert!(contents(&at_step(&model, 1)) == saved(&site));

    let job = start("--resume checkpoints");
    let trainer = job.trainer(0);
    count_all(&trainer).unwrap();
    assert_whole(&at_step(&model, 2));
    site.sateen("ticket job ticket --revoke").succeeds();
    until("the refusal", || model.problem().is_some_and(|it| it.contains("revoked")));
    count_all(&trainer).unwrap();
    assert_eq!((model.refresh(), model.step()), (Ok(false), 2));
}

#[test]
fn it_keeps_only_the_chosen_tables_in_the_chosen_type() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    count_all(&trainer).unwrap();
    zeros(&trainer, "a", 2, options())
        .warm_start(&[900], &[254.0, 3.0 + 1.0 / 1024.0 / 4.0])
        .unwrap();
    for (dtype, row) in [(Dtype::Float16, [254.0, 3.0]), (Dtype::Int8, [254.0, 4.0])] {
        let model = follow_with(&site, &ModelOptions::default().tables(["a"]).dtype(dtype));
        let snapshot = model.unwrap().snapshot();
        assert_eq!(snapshot.pull("a", &[900]).unwrap(), row);
        assert_eq!(snapshot.dense("d").unwrap(), [1.0; DENSE]);
        assert_contains(snapshot.dim("b").unwrap_err(), "not among the chosen");
    }
    let misspelt = follow_with(&site, &ModelOptions::default().tables(["c"])).err().unwrap();
    assert_contains(misspelt, "no table `c` at step 1; the choices are `a`, `b`");
}

#[test]
fn a_step_that_is_larger_than_a_message_arrives_whole_while_training_goes_on() {
    const LARGE: usize = 3 << 20;
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "servers.shards = 1"]);
    let (trainer, model) = (job.trainer(0), follow(&site));
    let dense = trainer.dense("d", &[LARGE], &vec![0.0; LARGE], "default").unwrap();
    let (gradient, mut seen) = (vec![-1.0; LARGE], Vec::new());
    until("four states", || {
        dense.push(&gradient).and(trainer.step()).unwrap();
        let snapshot = model.snapshot();
        if snapshot.step() > seen.last().copied().unwrap_or(0) {
            seen.push(snapshot.step());
            assert!(snapshot.dense("d").unwrap().iter().all(|&it| it == snapshot.step() as f32));
        }
        seen.len() == 4
    });
}

/// Asks a shard's owner for its changes. Returns the next cursor, and whether a copy has begun.
fn ask(job: &Running<'_>, shard: u32, cursor: Option<FeedCursor>) -> (Option<FeedCursor>, bool) {
    let owner =
        job.status()["shards"]["map"][shard as usize]["copies"][0].as_u64().unwrap() as usize;
    let (address, credentials) = (addresses(job).remove(owner), job.dir().credentials().unwrap());
    let request =
        Feed { shards: vec![(ShardId(shard), cursor)], tables: None, at: None, room: 1 << 20 };
    let call = async { ServerStub::connect(&address, &credentials).await?.feed(&request).await };
    let changes = block_on(call).unwrap().unwrap().remove(0);
    (Some(changes.cursor), changes.is_reset)
}

#[test]
fn a_backup_that_takes_over_needs_no_new_copy_and_a_follower_that_stops_asking_is_forgotten() {
    let site = Site::new();
    let job = site.start(3, 1, &[SGD, REPLICATED, "servers.shards = 3"]);
    let (trainer, map) = (job.trainer(0), job.status()["shards"]["map"].clone());
    let shard = (0..3).find(|&it| map[it as usize]["copies"][0] == 2).unwrap();
    let (table, ids) = (zeros(&trainer, "t", 1, options()), Vec::from_iter(0..50_000));
    let (cursor, _) = ask(&job, shard, None);
    count(&trainer, &table, &ids).unwrap();
    site.sateen("scale job servers=2").succeeds();
    count(&trainer, &table, &ids).unwrap();
    let (cursor, is_reset) = ask(&job, shard, cursor);
    assert!(!is_reset);

    (0..50).for_each(|_| count(&trainer, &table, &ids).unwrap());
    assert!(ask(&job, shard, cursor).1);
}
