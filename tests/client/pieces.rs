//! Pieces, and trainers that come and go.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use sateen_client::{Error, Init, Job, Pieces, Table};
use serde_json::json;

use crate::data::parameters::scalars;
use crate::harness::process::{self, Signal};
use crate::harness::{App, GATED, Outcome, SGD, Site, assert_contains, until};
use crate::tools::train::link_census;

const SYNC: &str = "training.mode = 'sync'";
const ASYNC: &str = "training.mode = 'async'";
const BOUNDED: &str = "training.mode = 'bounded'\ntraining.staleness = 1";
/// No SIGTERM comes before a trainer has left, however slow the test is.
const GRACE: &str = "--set groups.workers.stop_grace=4m";

/// The epoch and the records.
fn take(pieces: &mut Pieces) -> Option<(u64, Range<u64>)> {
    pieces.next().map(|piece| piece.map(|it| (it.epoch, it.records)).unwrap())
}

/// Raises these rows: by 1, or in sync mode by 1 over the trainers in the step.
fn mark(table: &Table, ids: Range<u64>) {
    let ids = Vec::from_iter(ids);
    table.push(&ids, &vec![-1.0; ids.len()]).unwrap();
}

fn marks(app: &App<'_>, ids: Range<u64>) -> Vec<f32> {
    scalars(&app.reader()).pull(&Vec::from_iter(ids)).unwrap()
}

/// Takes a step for each piece that is left, and returns them.
fn work_off(trainer: &Job, pieces: &mut Pieces) -> Vec<(u64, Range<u64>)> {
    let table = scalars(trainer);
    let work = |(_, records): &(u64, Range<u64>)| {
        mark(&table, records.clone());
        trainer.step().unwrap();
    };
    std::iter::from_fn(|| take(pieces)).inspect(work).collect()
}

fn step_together(trainers: &[&Job]) {
    thread::scope(|scope| trainers.iter().for_each(|it| _ = scope.spawn(|| it.step().unwrap())));
}

fn kill(app: &App<'_>, container: &str) {
    process::signal(app.pid(container), Signal::KILL);
    app.when(container, |it| it["restarts"] == 1 && it["state"] == "running");
}

/// Has `advance` let the trainers go on, until those beyond `size` are gone.
fn scale_in(site: &Site, app: &App<'_>, size: u32, mut advance: impl FnMut()) {
    let mut scale = site.spawn(&format!("scale job workers={size}"));
    until("the scaling to begin", || app.status()["groups"]["workers"]["expected"] == size);
    until("the scaling to end", || {
        advance();
        scale.try_wait().unwrap().is_some()
    });
    Outcome::of(scale).succeeds();
}

#[test]
fn pieces_come_in_order_and_wrong_ones_are_refused() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let all = work_off(&trainer, &mut trainer.pieces("p", 5, 2, 2).unwrap());
    assert_eq!(all, [(0, 0..2), (0, 2..4), (0, 4..5), (1, 0..2), (1, 2..4), (1, 4..5)]);
    for (name, size, epochs) in [("p", 5, 2), ("empty", 0, 3), ("never", 5, 0)] {
        assert_eq!(take(&mut trainer.pieces(name, size, 2, epochs).unwrap()), None);
    }

    let first = |job: &Job, name, size, piece, epochs| {
        job.pieces(name, size, piece, epochs).and_then(|mut it| it.next().transpose())
    };
    for (refused, why) in [
        (first(&trainer, "", 5, 2, 1), "need a name"),
        (first(&trainer, "q", 5, 0, 1), "`piece` must be at least 1"),
        (first(&trainer, "q", u64::MAX, 1, 2), "fewer than 2^64"),
        (first(&trainer, "p", 6, 2, 3), "they began with size=5 and piece=2"),
        (first(&job.reader(), "p", 5, 2, 3), "only a trainer"),
    ] {
        assert!(matches!(&refused, Err(Error::Invalid(it)) if it.contains(why)), "{refused:?}");
    }
    assert_eq!(work_off(&trainer, &mut trainer.pieces("p", 5, 2, 3).unwrap()).len(), 3);
    assert_eq!((marks(&job, 0..5), trainer.is_leaving()), (vec![3.0; 5], false));
}

#[test]
fn trainers_scaled_2_4_1_with_one_killed_cover_every_record_of_every_epoch() {
    const SIZE: u64 = 200;
    const EPOCHS: u64 = 3;
    for mode in [SYNC, ASYNC, BOUNDED] {
        let site = Site::new();
        let job = site.start_with(GRACE, 2, 2, &[SGD, mode]);
        // Each step takes a permit, so that the work lasts through all changes.
        let (permits, working, left) = (AtomicU32::new(0), AtomicU32::new(0), AtomicU32::new(0));
        let work = |trainer: Job| {
            let (table, instance) = (scalars(&trainer), trainer.instance());
            let mut pieces = trainer.pieces("p", SIZE, 3, EPOCHS).unwrap();
            while let Some((epoch, records)) = take(&mut pieces) {
                for id in records.map(|record| epoch * SIZE + record) {
                    let spend = |permits: u32| permits.checked_sub(1);
                    until("a permit", || permits.fetch_update(SeqCst, SeqCst, spend).is_ok());
                    mark(&table, id..id + 1);
                    trainer.step().unwrap();
                }
                working.fetch_or(1 << instance, SeqCst);
            }
            assert_eq!(trainer.is_leaving(), instance > 0);
            if trainer.is_leaving() {
                left.fetch_add(1, SeqCst);
                job.exit(instance, 0);
            }
        };
        let until_working = |instances: u32| {
            until("each trainer to finish a piece", || {
                permits.store(1, SeqCst);
                working.load(SeqCst).count_ones() == instances
            });
        };
        thread::scope(|scope| {
            let start = |instance: u32| {
                let trainer = job.trainer(instance);
                scope.spawn(|| work(trainer));
            };
            (0..2).for_each(start);
            until_working(2);

            site.sateen("scale job workers=4").succeeds();
            start(2);
            let doomed = job.trainer(3);
            take(&mut doomed.pieces("p", SIZE, 3, EPOCHS).unwrap()).unwrap();
            kill(&job, "workers/3");
            start(3);
            until_working(4);

            scale_in(&site, &job, 1, || permits.store((left.load(SeqCst) < 3).into(), SeqCst));
            permits.store(u32::MAX, SeqCst);
        });
        let (marks, least) = (marks(&job, 0..SIZE * EPOCHS), if mode == SYNC { 0.25 } else { 1.0 });
        assert!(marks.iter().all(|mark| (least..=1.0).contains(mark)), "{mode}: {marks:?}");
        job.exit(0, 0);
        job.wait().succeeds();
    }
}

#[test]
fn the_piece_of_a_trainer_that_exits_goes_to_another_and_its_unended_step_is_dropped() {
    for (mode, code) in [(SYNC, Some(0)), (SYNC, Some(3)), (SYNC, None), (ASYNC, Some(0))] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD, mode]);
        let [stays, exits] = [0, 1].map(|instance| job.trainer(instance));
        let (table, mut pieces) = (scalars(&exits), exits.pieces("p", 3, 1, 1).unwrap());
        (0..2).for_each(|_| mark(&table, take(&mut pieces).unwrap().1));
        exits.close().unwrap();
        match code {
            Some(code) => job.exit(1, code),
            None => kill(&job, "workers/1"),
        }
        let taken = work_off(&stays, &mut stays.pieces("p", 3, 1, 1).unwrap());
        // In async mode both pushes were applied, which finished the piece that it moved on from.
        let expected = if mode == SYNC { (3, vec![1.0; 3]) } else { (2, vec![1.0, 2.0, 1.0]) };
        assert_eq!((taken.len(), marks(&job, 0..3)), expected, "{mode}, {code:?}");
    }
}

#[test]
fn a_trainer_that_waits_for_a_piece_holds_up_no_step_and_takes_over_when_one_comes_back() {
    for mode in [SYNC, ASYNC, BOUNDED] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD, mode]);
        let [busy, idle] = [0, 1].map(|instance| job.trainer(instance));
        let table = scalars(&busy);
        assert_eq!(take(&mut busy.pieces("p", 1, 1, 1).unwrap()), Some((0, 0..1)));
        thread::scope(|scope| {
            let waiting = scope.spawn(|| take(&mut idle.pieces("p", 1, 1, 1).unwrap()));
            for _ in 0..5 {
                mark(&table, 0..1);
                busy.step().unwrap();
            }
            assert_eq!(job.reader().wait_for_step(5).unwrap(), 5);
            assert!(!waiting.is_finished());
            busy.finish().unwrap();
            assert_eq!(waiting.join().unwrap(), Some((0, 0..1)));
        });
        assert_eq!((idle.current_step().unwrap(), marks(&job, 0..1)), (5, vec![5.0]), "{mode}");
        assert_eq!(work_off(&idle, &mut idle.pieces("p", 1, 1, 1).unwrap()), [(0, 0..1)]);
        assert_eq!((idle.current_step().unwrap(), marks(&job, 0..1)), (6, vec![6.0]), "{mode}");
    }
}

#[test]
fn pushes_that_no_step_has_ended_are_applied_before_the_pieces_end() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    trainer.pieces("p", 4, 2, 1).unwrap().for_each(|piece| mark(&table, piece.unwrap().records));
    assert_eq!((trainer.current_step().unwrap(), marks(&job, 0..4)), (1, vec![1.0; 4]));
}

#[test]
fn a_trainer_that_is_restarted_after_it_has_finished_gets_no_piece() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    work_off(&trainer, &mut trainer.pieces("p", 2, 1, 1).unwrap());
    trainer.finish().unwrap();
    kill(&job, "workers/0");
    let trainer = job.trainer(0);
    assert_eq!(take(&mut trainer.pieces("p", 2, 1, 1).unwrap()), None);
    assert!(!trainer.is_leaving());
}

#[test]
fn a_resumed_job_goes_on_with_the_pieces_that_its_checkpoint_had_not_finished() {
    for mode in [SYNC, ASYNC] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD, mode]);
        let trainers = [0, 1].map(|instance| job.trainer(instance));
        let mut pieces = trainers.each_ref().map(|it| it.pieces("p", 4, 1, 1).unwrap());
        assert_eq!(pieces.each_mut().map(take), [Some((0, 0..1)), Some((0, 1..2))]);
        step_together(&trainers.each_ref());
        assert_eq!(take(&mut pieces[1]), Some((0, 2..3)));
        site.sateen("checkpoint save job saved").succeeds();
        site.sateen("stop job --force").succeeds();

        for (checkpoint, epochs, expected) in [
            ("saved", 1, &[(0, 0..1), (0, 2..3), (0, 3..4)][..]),
            ("checkpoints", 1, &[]),
            ("checkpoints", 2, &[(1, 0..1), (1, 1..2), (1, 2..3), (1, 3..4)]),
        ] {
            let job = site.start_with(&format!("--resume {checkpoint}"), 3, 1, &[SGD, mode]);
            let taken = job.train(|it| work_off(it, &mut it.pieces("p", 4, 1, epochs).unwrap()));
            assert_eq!(taken, [expected], "{mode}");
            job.exit(0, 0);
            assert_eq!(job.wait().code, Some(expected.is_empty().into()));
        }
    }
}

#[test]
fn a_trainer_joins_at_the_current_step_when_restarted_or_added_and_leaves_at_the_end_of_one() {
    let site = Site::new();
    let job = site.start_with(GRACE, 2, 2, &[SGD]);
    let [first, doomed] = [0, 1].map(|instance| job.trainer(instance));
    (0..3).for_each(|_| step_together(&[&first, &doomed]));
    mark(&scalars(&doomed), 3..4);
    doomed.close().unwrap();
    kill(&job, "workers/1");
    site.sateen("scale job workers=3").succeeds();
    let [restarted, added] = [1, 2].map(|instance| job.trainer(instance));
    let all = [&first, &restarted, &added];
    for (trainer, id) in all.into_iter().zip(0..) {
        assert_eq!(trainer.current_step().unwrap(), 3);
        scalars(trainer).push(&[id], &[-3.0]).unwrap();
    }
    step_together(&all);
    assert_eq!(marks(&job, 0..4), [1.0, 1.0, 1.0, 0.0]);

    let mut steps = 0.0;
    scale_in(&site, &job, 2, || {
        if !added.is_leaving() {
            scalars(&added).push(&[4], &[-3.0]).unwrap();
            step_together(&all);
            steps += 1.0;
            if added.is_leaving() {
                assert_contains(added.step().unwrap_err(), "was scaled away");
                job.exit(2, 0);
            }
        }
    });
    mark(&scalars(&first), 5..6);
    step_together(&[&first, &restarted]);
    assert_eq!(marks(&job, 4..6), [steps, 0.5]);
}

#[test]
fn a_trainer_that_connects_after_it_was_scaled_away_is_told_to_leave() {
    let site = Site::new();
    let deaf = GATED.replace("'gate=", "'trap \"\" TERM; touch up-$SATEEN_INSTANCE; gate=");
    let file =
        format!("{SGD}\n{ASYNC}\ngroups.workers = {{ {deaf}, instances = 2, trainer = true }}");
    let app = site.app_with(GRACE, &file);
    until("it to ignore signals", || site.path("up-1").exists());
    let mut late = None;
    scale_in(&site, &app, 1, || {
        let late = late.get_or_insert_with(|| app.connect("workers/1"));
        if !late.is_leaving() {
            late.step().unwrap();
            if late.is_leaving() {
                app.end("workers/1", 0);
            }
        }
    });
    assert!(late.unwrap().is_leaving());
}

/// Starts `sateen train ARGUMENTS` as two trainers, with a third that holds them to its own steps.
fn paced<'a>(site: &'a Site, settings: &str, arguments: &str) -> (App<'a>, Job) {
    let command = Vec::from_iter(["sateen", "train"].into_iter().chain(arguments.split(' ')));
    let file = format!(
        "{settings}
        checkpoint.dir = 'checkpoints'
        groups.workers = {{ command = {command:?}, instances = 2, trainer = true, ready = 'connected' }}
        groups.yoke = {{ {GATED}, trainer = true }}"
    );
    let app = site.app_with(GRACE, &file);
    let yoke = app.connect("yoke/0");
    (0..5).for_each(|_| yoke.step().unwrap());
    (app, yoke)
}

const ADAGRAD: &str = "optimizers.default = { plugin = 'adagrad', params.lr = 0.2 }";

/// Scales the trainers of a [`paced`] job to 4, kills the first, and lets it end alone.
fn upset(site: &Site, app: &App<'_>, yoke: &Job) {
    site.sateen("scale job workers=4").succeeds();
    (0..20).for_each(|_| yoke.step().unwrap());
    kill(app, "workers/0");
    (0..20).for_each(|_| yoke.step().unwrap());
    scale_in(site, app, 1, || yoke.step().unwrap());
    (1..4).for_each(|instance| assert_left(app, instance));
    assert!(app.status()["metrics"]["auc"].is_null());
    yoke.finish().unwrap();
    app.when_in("workers/0", "completed");
}

fn assert_left(app: &App<'_>, instance: u32) {
    app.logged(&format!("workers/{instance}"), "scaled away at step");
    let mut ends = app.events("container-stopped").into_iter();
    let end = ends.rfind(|it| it["group"] == "workers" && it["instance"] == instance).unwrap();
    assert_contains(&end["reason"], "status 0");
}

#[test]
fn train_with_pieces_reads_every_record_of_every_epoch_while_trainers_come_and_go() {
    const RECORDS: u64 = 1250 * 32;
    let site = Site::new();
    site.write("data", String::from_iter((0..RECORDS).map(|record| format!("1 {record}:1\n"))));
    // So little is learned that each reading of a record raises its weight by the same.
    let settings =
        format!("{BOUNDED}\noptimizers.default = {{ plugin = 'sgd', params.lr = 1e-6 }}");
    let (app, yoke) = paced(&site, &settings, "--data data --pieces --epochs 3 --batch-size 32");
    upset(&site, &app, &yoke);
    let linear = yoke.table("linear", 1, "default", Init::Zeros).unwrap();
    let weights = linear.pull(&Vec::from_iter(0..RECORDS)).unwrap();
    let readings = Vec::from_iter(weights.iter().map(|it| (it * 2.0 * 32.0 / 1e-6).round() as u64));
    assert_eq!(readings.iter().min(), Some(&3));
    assert!(readings.iter().sum::<u64>() <= 3 * RECORDS + 1024, "more than a piece was repeated");
}

#[test]
fn train_with_pieces_tests_once_and_at_the_end() {
    let site = Site::new();
    let (app, yoke) = paced(&site, ADAGRAD, "--synthetic 100000 --pieces --batch-size 32");
    upset(&site, &app, &yoke);
    app.end("yoke/0", 0);
    app.wait().succeeds();
    assert!(app.status()["metrics"]["auc"].as_f64().unwrap() > 0.75);
    assert_eq!(app.log("workers").iter().filter(|line| line.contains("test AUC")).count(), 1);
}

#[test]
#[ignore = "needs the census files; see examples/census/README.md"]
fn the_census_reaches_an_auc_of_0_91_while_trainers_come_and_go() {
    let site = Site::new();
    link_census(&site);
    let data = "--data adult.data --test adult.test --label 15 --positive >50K --ignore 3";
    let (app, yoke) = paced(&site, ADAGRAD, &format!("{data} --pieces --epochs 5 --batch-size 32"));
    upset(&site, &app, &yoke);
    app.end("yoke/0", 0);
    app.wait().succeeds();
    assert!(app.status()["metrics"]["auc"].as_f64().unwrap() >= 0.91);
}

#[test]
fn train_with_pieces_does_not_test_when_it_is_scaled_away() {
    let site = Site::new();
    let (app, yoke) = paced(&site, ADAGRAD, "--synthetic 1000000 --pieces");
    scale_in(&site, &app, 0, || yoke.step().unwrap());
    assert_left(&app, 0);
    assert!(app.status()["metrics"]["auc"].is_null());
}

#[test]
fn train_without_pieces_keeps_its_split_when_a_trainer_is_added_and_one_is_killed() {
    let digests = [false, true].map(|is_upset| {
        let site = Site::new();
        let (app, yoke) = paced(&site, ADAGRAD, "--synthetic 10000 --epochs 2");
        if is_upset {
            site.sateen("scale job workers=3").succeeds();
            app.logged("workers/2", "has nothing to do");
            app.when_in("workers/2", "completed");
            kill(&app, "workers/1");
        }
        app.end("yoke/0", 0);
        drop(yoke);
        assert_contains(app.wait().succeeds(), "completed at step 40");
        site.digest("checkpoints")
    });
    assert_eq!(digests[0], digests[1]);
}

#[test]
fn train_without_pieces_refuses_to_be_scaled_in_and_reads_every_record() {
    const RECORDS: u64 = 400;
    let site = Site::new();
    site.write("data", String::from_iter((0..RECORDS).map(|record| format!("1 {record}:1\n"))));
    let (app, yoke) = paced(&site, ADAGRAD, "--data data --batch-size 10");
    let refused = site.sateen("scale job workers=1");
    assert_ne!(refused.code, Some(0));
    assert_contains(refused.err, "start `sateen train` with --pieces");
    yoke.finish().unwrap();
    until("the end", || app.column("workers", "state") == json!(["completed", "completed"]));
    let linear = yoke.table("linear", 1, "default", Init::Zeros).unwrap();
    assert!(linear.pull(&Vec::from_iter(0..RECORDS)).unwrap().iter().all(|&weight| weight > 0.0));
}
