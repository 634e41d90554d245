//! A server at its memory limit.

use sateen_client::{Error, Job, Table};
use serde_json::json;

use crate::data::checkpoints::ADAM;
use crate::data::parameters::{ASYNC, MODES};
use crate::data::protocol::shard_map;
use crate::data::tables::{count, memory_used, options, zeros};
use crate::harness::{SGD, Site, assert_contains, eventually};

/// For tests that do not ask whether the process keeps to `servers.memory`.
const FOUR_MIB: &str = "servers.memory = '1GiB'\nservers.reserved_memory = '1020MiB'";

/// Stores new rows, `batch` in a step, until that is refused. Returns their number.
#[track_caller]
pub(crate) fn fill(trainer: &Job, table: &Table, ids: &[u64], batch: usize) -> usize {
    let refused = ids.chunks(batch).position(|ids| match count(trainer, table, ids) {
        Ok(()) => false,
        Err(Error::Full(_)) => true,
        Err(error) => panic!("{error}"),
    });
    refused.expect("a refusal") * batch
}

/// Only one server fills up, so any other could take its part of each push.
fn refuses_whole(mode: &str, servers: u32) {
    const DIM: usize = 1024;
    let site = Site::new();
    // Half is for rows: 20,480 of these.
    let job = site.start(servers, 1, &[SGD, mode, "servers.memory = '160MiB'"]);
    let (trainer, map) = (job.trainer(0), shard_map(&job));
    let table = zeros(&trainer, "t", DIM, options());
    let owner = |id| map.owner(map.sharding().of_row(id));
    let stored = Vec::from_iter(0..40);
    let new = Vec::from_iter((40..).filter(|&id| owner(id) == owner(0)).take(30_000));
    let holds = |ids: &[u64], value: f32| table.pull(ids).unwrap().iter().all(|&it| it == value);
    let is_refused = |ids: &[u64], rows: usize, value: f32| {
        let step = trainer.current_step().unwrap();
        let refusal = count(&trainer, &table, &[&stored, ids].concat());
        let Err(Error::Full(why)) = refusal else { panic!("{refusal:?}") };
        assert_contains(why, "table `t` does not fit in the server's 80 MiB; add servers");
        assert_eq!(trainer.current_step().unwrap(), step);
        trainer.step().unwrap();
        assert!(holds(&stored, value) && holds(&ids[..50], 0.0));
        assert_eq!(table.rows().unwrap(), (stored.len() + rows) as u64);
    };
    count(&trainer, &table, &stored).unwrap();
    new[..15_000].chunks(1000).for_each(|ids| count(&trainer, &table, ids).unwrap());

    // Most of its messages would fit.
    is_refused(&new[15_000..20_000], 15_000, 1.0);
    let event = eventually("the event", || job.events("memory-full").pop());
    assert_eq!(event["group"], "servers");
    assert_contains(&event["reason"], "table `t` does not fit");

    // It has left no reservation behind. These are one message to each server.
    let rows = 15_000 + fill(&trainer, &table, &new[15_000..], 50);
    assert!(rows > 18_000, "{rows}");
    is_refused(&new[rows..][..50], rows, 1.0);
    count(&trainer, &table, &[&stored, &new[..500]].concat()).unwrap();
    assert!(holds(&stored, 2.0) && holds(&new[..500], 2.0));
    site.sateen("checkpoint save job saved").succeeds();

    site.sateen(&format!("scale job servers={}", servers + 1)).succeeds();
    // A server lets go of a shard a moment after the handover.
    eventually("room", || count(&trainer, &table, &new[rows..][..2000]).ok());
    assert!(holds(&new[500..rows + 2000], 1.0));
    assert_eq!(job.column("servers", "restarts"), json!(vec![0; servers as usize + 1]));
    assert_eq!(job.events("memory-full").len(), 1);
}

#[test]
fn one_sync_server_refuses_a_push_whole_and_loses_nothing() {
    refuses_whole(MODES[0], 1);
}

#[test]
fn one_async_server_refuses_a_push_whole_and_loses_nothing() {
    refuses_whole(ASYNC, 1);
}

#[test]
fn no_sync_server_takes_a_push_that_another_refuses() {
    refuses_whole(MODES[0], 2);
}

#[test]
fn no_async_server_takes_a_push_that_another_refuses() {
    refuses_whole(ASYNC, 2);
}

/// All shards' indexes and columns double at about the same number of rows, here just at the limit.
#[test]
fn a_server_whose_shards_all_grow_at_once_keeps_to_its_limit_and_can_still_train_and_resume() {
    let (site, ids) = (Site::new(), Vec::from_iter(0..200_000));
    let job = site.start(1, 1, &[SGD, FOUR_MIB]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", 1, options());
    let rows = fill(&trainer, &table, &ids, 14_000);
    assert!(rows > 0 && memory_used(&job) <= 4 << 20);
    count(&trainer, &table, &ids[..1000]).unwrap();
    drop(trainer);
    job.complete();

    let job = site.start_with("--resume checkpoints", 1, 1, &[SGD, FOUR_MIB]);
    let table = zeros(&job.reader(), "t", 1, options());
    assert_eq!(table.rows().unwrap(), rows as u64);
    assert_eq!(table.pull(&[999, 1000]).unwrap(), [2.0, 1.0]);
}

/// The push also has an empty part for each other shard, which tells it the step.
#[test]
fn an_async_push_to_a_few_shards_of_a_table_that_evicts_is_refused_whole() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, FOUR_MIB, ASYNC]);
    let (trainer, sharding) = (job.trainer(0), shard_map(&job).sharding());
    let table = zeros(&trainer, "t", 256, options().evict_after(9));
    // Each shard's rows fill a message.
    let of = |shard| (0..).filter(move |&id| sharding.of_row(id).0 == shard).take(512);
    let ids = Vec::from_iter((0..8).flat_map(of));
    for _ in 0..5 {
        assert_eq!(fill(&trainer, &table, &ids, ids.len()), 0);
    }
    assert_eq!(table.rows().unwrap(), 0);
}

#[test]
fn a_refused_push_is_no_update() {
    let site = Site::new();
    let job = site.start(1, 1, &[ADAM, FOUR_MIB]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", 256, options());
    count(&trainer, &table, &[1]).unwrap();
    assert_eq!(fill(&trainer, &table, &Vec::from_iter(0..2000), 2000), 0);
    trainer.step().unwrap();
    job.complete();
    assert_eq!(site.json("checkpoint inspect checkpoints")["parameters"]["t"]["updates"], 1);
}

#[test]
fn rows_grow_old_and_make_room_while_every_push_is_refused() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(1, 1, &[SGD, FOUR_MIB, mode, "servers.shards = 2"]);
        let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..10_000));
        let table = zeros(&trainer, "t", 256, options().evict_after(50));
        let rows = fill(&trainer, &table, &ids, 100);
        while count(&trainer, &table, &ids[rows..][..100]).is_err() {
            trainer.step().unwrap();
            assert!(trainer.current_step().unwrap() < 60, "{mode}");
        }
        assert_eq!(table.pull(&[0, rows as u64]).unwrap()[255..257], [0.0, 1.0]);
    }
}

#[test]
fn the_parts_of_a_push_cannot_all_count_on_the_same_evicted_rows() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, FOUR_MIB, ASYNC, "servers.shards = 1"]);
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..20_000));
    let table = zeros(&trainer, "t", 256, options().evict_after(1));
    count(&trainer, &table, &ids[..600]).unwrap();
    (0..2).for_each(|_| count(&trainer, &table, &[0]).unwrap());
    assert_eq!(table.rows().unwrap(), 1);
    assert!(matches!(count(&trainer, &table, &ids), Err(Error::Full(_))));
    trainer.step().unwrap();
    count(&trainer, &table, &ids[..600]).unwrap();
    assert!(memory_used(&job) < 1 << 20);
}

#[test]
fn pieces_go_on_after_a_refusal() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, FOUR_MIB]);
    let trainer = job.trainer(0);
    let (table, mut pieces) =
        (zeros(&trainer, "t", 256, options()), trainer.pieces("p", 10, 5, 1).unwrap());
    assert_eq!(pieces.next().unwrap().unwrap().records, 0..5);
    table.push(&Vec::from_iter(0..5000), &vec![1.0; 5000 * 256]).unwrap();
    assert!(matches!(pieces.next(), Some(Err(Error::Full(_)))));
    assert_eq!(pieces.next().unwrap().unwrap().records, 5..10);
}
