//! Going on with new data, or with a model that has changed.

use sateen_client::{Init, Job, Precision};
use serde_json::json;

use crate::data::checkpoints::{ADAM, count_until, digest_after, names, saved_scalars};
use crate::data::parameters::{MODES, scalars};
use crate::data::tables::{FEW_SHARDS, count, options, zeros};
use crate::harness::{REPLICATED, Running, SGD, Site, assert_contains, eventually};

/// Adds 1 to the row of each record that the job hands out, and completes its trainer.
fn train_a_day(job: &Running<'_>) {
    let trainer = job.trainer(0);
    for piece in trainer.pieces("train", 100, 10, 1).unwrap() {
        count(&trainer, &scalars(&trainer), &Vec::from_iter(piece.unwrap().records)).unwrap();
    }
    job.exit(0, 0);
}

#[test]
fn a_resume_of_finished_pieces_fails_and_a_warm_start_hands_them_all_out() {
    for mode in MODES {
        let site = Site::new();
        let day = |flags| {
            let job = site.start_with(flags, 1, 1, &[SGD, mode]);
            train_a_day(&job);
            job.wait()
        };
        day("").succeeds();
        day("--resume checkpoints").exits(1, "run the job with `--warm-start`");
        assert_eq!(names(&site), ["000001-step-10"]);
        day("--warm-start checkpoints").succeeds();
        assert_eq!(saved_scalars(&site, "checkpoints/000002-step-20"), [2.0; 100]);
    }
}

#[test]
fn a_resume_that_takes_no_step_says_so() {
    let site = Site::new();
    digest_after(&site, "", 1, 2);
    digest_after(&site, "--resume checkpoints", 1, 2);
    assert_contains(
        site.sateen("events job").succeeds(),
        "no step was taken after the checkpoint's step 2",
    );
}

#[test]
fn the_first_step_of_the_data_and_the_notes_outlast_going_back_and_a_resume() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED]);
    let trainer = job.trainer(0);
    assert_eq!(trainer.replace_note("day", None, "1").unwrap(), "1");
    assert_eq!(trainer.replace_note("day", None, "late").unwrap(), "1");
    assert_contains(trainer.replace_note("long", None, &"x".repeat(4 << 20)).unwrap_err(), "4 MiB");
    job.kill("servers/0");
    train_a_day(&job);
    job.wait().succeeds();
    let state =
        |trainer: &Job| (trainer.first_step().unwrap(), trainer.note("day").unwrap().unwrap());

    let job = site.start_with("--warm-start checkpoints", 1, 1, &[SGD]);
    let trainer = job.trainer(0);
    assert_eq!(state(&trainer), (10, "1".into()));
    trainer.replace_note("day", Some("1"), "2").unwrap();
    job.kill("servers/0");
    job.rewound(1);
    let trainer = job.trainer(0);
    assert_eq!(state(&trainer), (10, "1".into()));
    assert_eq!(
        trainer.pieces("train", 100, 10, 1).unwrap().next().unwrap().unwrap().records,
        0..10
    );
    trainer.replace_note("day", Some("1"), "2").unwrap();
    count_until(&trainer, 12);
    site.sateen("stop job").succeeds();

    let job = site.start_with("--resume checkpoints", 1, 1, &[SGD]);
    assert_eq!(state(&job.trainer(0)), (10, "2".into()));
}

/// Trains a table of each kind and two tensors on to step `last`, and returns all their values.
fn train_as(trainer: &Job, [table, layers]: [&str; 2], last: u64) -> Vec<f32> {
    const LEN: usize = 50_000;
    let choices = options().dtype(Precision::Bfloat16).admit_after(3).evict_after(9);
    let (plain, counted) =
        (zeros(trainer, table, 3, options()), zeros(trainer, &format!("{table}.rare"), 2, choices));
    let ramp = Vec::from_iter((0..LEN).map(|it| it as f32));
    let dense = ["a", "b"]
        .map(|it| trainer.dense(&format!("{layers}{it}"), &[LEN], &ramp, "default").unwrap());
    let ids = Vec::from_iter(0..200);
    for step in trainer.current_step().unwrap()..last {
        let gradient = step as f32 - 1.5;
        plain
            .push(&ids, &[gradient; 600])
            .and(counted.push(&ids[..100], &[gradient; 200]))
            .unwrap();
        dense[0].push(&[gradient; LEN]).and(dense[1].push(&ramp)).and(trainer.step()).unwrap();
    }
    // The rounding of 16-bit rows depends on their table's name, and their number does not.
    let admitted = vec![counted.rows().unwrap() as f32];
    [plain.pull(&ids).unwrap(), admitted, dense[0].pull().unwrap(), dense[1].pull().unwrap()]
        .concat()
}

#[test]
fn renamed_parameters_train_on_with_their_weights_slots_and_candidates() {
    // With more shards than slices, a new name puts a tensor on shards that had none of it.
    let layouts = [FEW_SHARDS, "servers.shards = 64"];
    for (mode, shards) in MODES.into_iter().flat_map(|mode| layouts.map(|it| (mode, it))) {
        let (site, settings) = (Site::new(), [ADAM, shards, mode, "checkpoint.increments = 3"]);
        let job = site.start(2, 1, &settings);
        for last in 1..=2 {
            train_as(&job.trainer(0), ["items", ""], last);
            site.sateen("checkpoint save job checkpoints").succeeds();
        }
        let expected = train_as(&job.trainer(0), ["items", ""], 3);
        site.sateen("stop job --force").succeeds();

        let job = site.start_with(
            "--resume checkpoints --rename *=model.* --rename items*=item*",
            3,
            1,
            &settings,
        );
        job.recovered();
        job.kill("servers/1");
        job.rewound(1);
        assert!(train_as(&job.trainer(0), ["item", "model."], 3) == expected);
        job.complete();
        let saved = site.json("checkpoint inspect checkpoints");
        let saved = Vec::from_iter(saved["parameters"].as_object().unwrap().keys());
        assert_eq!(saved, ["item", "item.rare", "model.a", "model.b"]);
        assert!(
            job.events("parameters-changed").is_empty() && !job.dir().renamed_checkpoint().exists()
        );
    }
}

/// A site with a checkpoint of the table `scalars` at step 2.
fn with_scalars() -> Site {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    count_until(&job.trainer(0), 2);
    job.complete();
    site
}

#[test]
fn a_new_parameter_beside_an_unused_one_of_its_shape_fails_the_job_before_a_step_counts() {
    let site = with_scalars();
    for (mode, takes_steps) in [(MODES[0], true), (MODES[1], true), (MODES[0], false)] {
        let job = site.start_with("--resume checkpoints", 2, 2, &[SGD, mode]);
        job.train(|trainer| {
            let table = zeros(trainer, "scalar", 1, options());
            if takes_steps {
                count(trainer, &table, &[1]).unwrap_err();
            }
        });
        (0..2).for_each(|instance| job.exit(instance, 0));
        let told = job.wait().exits(1, "--rename scalars=scalar");
        assert_contains(told, "--drop scalars");
        assert_eq!((names(&site), job.step()), (vec!["000001-step-2".into()], 2));
    }
    let job = site.start_with("--resume checkpoints --drop scal*", 1, 1, &[SGD]);
    let trainer = job.trainer(0);
    count(&trainer, &zeros(&trainer, "scalar", 1, options()), &[1]).unwrap();
    job.complete();
    assert_eq!(
        site.json("checkpoint inspect checkpoints")["parameters"].as_object().unwrap().len(),
        1
    );
}

#[test]
fn a_parameter_that_only_a_slower_trainer_opens_is_not_unused() {
    let site = with_scalars();
    for mode in MODES {
        let job = site.start_with("--resume checkpoints/000001-step-2", 1, 2, &[SGD, mode]);
        let quick = job.trainer(0);
        let table = zeros(&quick, "more", 1, options());
        std::thread::scope(|scope| {
            scope.spawn(|| count(&quick, &table, &[1]).unwrap());
            count_until(&job.trainer(1), 3);
        });
        job.complete();
        let event = job.events("parameters-changed").remove(0);
        assert_eq!(json!([event["new"], event["unused"]]), json!([["more"], []]));
    }
}

#[test]
fn a_new_and_an_unused_parameter_of_other_shapes_are_an_event() {
    let site = with_scalars();
    let job = site.start_with("--warm-start checkpoints", 1, 1, &[SGD]);
    let trainer = job.trainer(0);
    count(&trainer, &trainer.table("pairs", 2, "default", Init::Zeros).unwrap(), &[1]).unwrap();
    let event = eventually("the event", || job.events("parameters-changed").pop());
    assert_eq!(json!([event["new"], event["unused"]]), json!([["pairs"], ["scalars"]]));
    job.complete();
    assert_eq!(
        (job.events("parameters-changed").len(), saved_scalars(&site, "checkpoints")),
        (1, vec![2.0; 100])
    );
}

#[test]
fn a_rename_or_a_drop_that_cannot_be_meant_is_refused() {
    let site = Site::new();
    digest_after(&site, "", 1, 1);
    for (flags, message) in [
        ("--resume checkpoints --rename user=people", "did you mean `users`?"),
        ("--warm-start checkpoints --drop model.*", "`--drop model.*` matches no parameter"),
        ("--resume checkpoints --rename users=layer", "would both be called `layer`"),
        ("--resume checkpoints --rename u*=people", "a closing * on both sides"),
        ("--resume checkpoints --rename users=", "`users` cannot be renamed"),
        ("--resume checkpoints --rename users=a --drop users", "contradicts"),
        ("--resume checkpoints --rename users", "expected OLD=NEW"),
        ("--resume checkpoints --warm-start checkpoints", "cannot be used with"),
        ("--drop users", "--resume"),
    ] {
        site.sateen(&format!("run job.toml {flags}")).exits(2, message);
    }
}

#[test]
fn an_async_resume_in_which_only_the_slower_trainer_has_work_has_trained() {
    let site = Site::new();
    let settings = [SGD, crate::data::parameters::ASYNC];
    for (flags, steps) in [("", [9, 2]), ("--resume checkpoints", [0, 3])] {
        let job = site.start_with(flags, 1, 2, &settings);
        for (instance, steps) in (0..).zip(steps) {
            let trainer = job.trainer(instance);
            (0..steps).for_each(|_| trainer.step().unwrap());
        }
        job.complete();
    }
    assert!(!site.sateen("events job").succeeds().contains("no step was taken"));
}

#[test]
fn a_trainer_that_notes_the_end_of_its_pieces_may_find_them_finished() {
    let site = Site::new();
    for flags in ["", "--resume checkpoints"] {
        let job = site.start_with(flags, 1, 1, &[SGD]);
        let trainer = job.trainer(0);
        trainer.pieces("p", 2, 1, 1).unwrap().for_each(|_| trainer.step().unwrap());
        if !flags.is_empty() {
            trainer.replace_note("data", None, "finished").unwrap();
        }
        job.complete();
    }
}

#[test]
fn a_step_without_a_push_does_not_hide_that_all_pieces_were_finished() {
    let site = Site::new();
    for (flags, code) in [("", 0), ("--resume checkpoints", 1)] {
        let job = site.start_with(flags, 1, 1, &[SGD]);
        let trainer = job.trainer(0);
        trainer.pieces("p", 2, 1, 1).unwrap().for_each(|_| trainer.step().unwrap());
        trainer.step().unwrap();
        job.exit(0, 0);
        assert_eq!(job.wait().code, Some(code));
    }
}
