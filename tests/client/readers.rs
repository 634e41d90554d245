//! Reading never creates a parameter, or fixes its options.

use std::thread;

use sateen_client::{Error, Init};
use serde_json::json;

use crate::data::parameters::scalars;
use crate::harness::{GATED, SGD, Site, assert_contains};

const NORMAL: Init = Init::Normal { std: 1.0 };

#[test]
fn a_reader_from_outside_gets_what_the_trainers_have_made_or_a_list_of_it() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let (reader, trainer) = (job.reader(), job.trainer(0));
    let open = |name, dim| reader.table(name, dim, "default", Init::Zeros);
    assert_contains(open("users", 4).err().unwrap(), "no parameter `users`");

    let users = trainer.table("users", 4, "default", NORMAL).unwrap();
    trainer.dense("bias", &[1], &[2.0], "default").unwrap();
    assert_eq!(open("users", 4).unwrap().pull(&[7]).unwrap(), users.pull(&[7]).unwrap());
    assert_eq!(reader.dense("bias", &[1], &[0.0], "other").unwrap().pull().unwrap(), [2.0]);
    assert_contains(open("users", 5).err().unwrap(), "is already a table of dim 4");
    let misspelled = open("usres", 4).err().unwrap();
    assert!(matches!(misspelled, Error::Invalid(_)));
    assert_contains(misspelled, "it has `users`, `bias`");
    assert_contains(
        reader.dense("bais", &[1], &[0.0], "default").err().unwrap(),
        "it has `bias`, `users`",
    );

    job.complete();
    let saved = site.json("checkpoint inspect checkpoints");
    assert_eq!(
        json!(Vec::from_iter(saved["parameters"].as_object().unwrap().keys())),
        json!(["bias", "users"])
    );
}

#[test]
fn a_reader_in_the_job_waits_for_a_table_until_no_trainer_is_left() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, &format!("groups.evaluator = {{ {GATED} }}")]);
    let reader = job.connect("evaluator/0");
    let open = |name| reader.table(name, 4, "default", Init::Zeros).and_then(|it| it.pull(&[7]));
    thread::scope(|scope| {
        let (found, misspelled) = (scope.spawn(|| open("users")), scope.spawn(|| open("usres")));
        let trainer = job.trainer(0);
        let row = trainer.table("users", 4, "default", NORMAL).unwrap().pull(&[7]).unwrap();
        assert_eq!(found.join().unwrap().unwrap(), row);
        assert!(!misspelled.is_finished());
        trainer.finish().unwrap();
        assert_contains(misspelled.join().unwrap().unwrap_err(), "it has `users`");
    });
}

#[test]
fn a_group_before_the_trainers_creates_a_table_only_by_storing_rows() {
    let site = Site::new();
    let app = site.app(&format!(
        "groups.load = {{ {GATED} }}\ngroups.workers = {{ {GATED}, trainer = true, after.load = 'completed' }}"
    ));
    let loader = app.connect("load/0");
    let (filled, read) =
        (scalars(&loader), loader.table("users", 4, "default", Init::Zeros).unwrap());
    assert_eq!(filled.rows().unwrap(), 0);
    filled.warm_start(&[1], &[5.0]).unwrap();
    assert_eq!((filled.rows().unwrap(), filled.pull(&[1]).unwrap()), (1, vec![5.0]));
    assert_contains(read.pull(&[1]).unwrap_err(), "it has `scalars`");

    app.end("load/0", 0);
    let trainer = app.connect("workers/0");
    assert_eq!(scalars(&trainer).pull(&[1]).unwrap(), [5.0]);
    trainer.table("users", 4, "default", NORMAL).unwrap();
}

#[test]
fn a_caller_inside_an_async_runtime_can_make_any_number_of_calls() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let trainer = job.trainer(0);
        let table = scalars(&trainer);
        for step in 1..=300 {
            table.push(&[1], &[-1.0]).and(trainer.step()).unwrap();
            assert_eq!((table.pull(&[1]).unwrap(), table.rows().unwrap()), (vec![step as f32], 1));
        }
    });
}

#[test]
fn a_push_arrives_although_its_trainer_makes_no_further_call() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "training.mode = 'async'"]);
    let trainer = job.trainer(0);
    let (table, watched) = (scalars(&trainer), scalars(&job.reader()));
    table.push(&[1], &[-1.0]).unwrap();
    crate::harness::until("the push", || watched.pull(&[1]).unwrap() == [1.0]);
}
