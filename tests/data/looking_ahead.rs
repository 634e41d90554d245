//! Rows that are read before the step that needs them, and gradients that leave before its end.

use sateen_model::{ParameterId, ParameterRef, Part};
use sateen_protocol::{Answered, Frame, Intent};
use sateen_wire::{Link, ServerStub, block_on};

use crate::data::parameters::scalars;
use crate::data::protocol::addresses;
use crate::harness::{Running, SGD, Site};

/// The places and the values that the server sends for the ids from 0 to 999.
fn refreshed(job: &Running<'_>, table: &str, step: u64) -> Vec<(u32, f32)> {
    let (address, credentials) = (addresses(job).remove(0), job.dir().credentials().unwrap());
    let (ids, mut frame) = (Vec::from_iter(0..1000), Frame::default());
    let parameter = ParameterRef { id: ParameterId::of(table), generation: 0 };
    let part = Part { keys: &ids, ..Part::default() };
    frame.add((parameter, Default::default()), Intent::Refresh { step }, [part]);
    let read = |answered: Answered, bytes: &[u8]| {
        assert_eq!(answered.outcomes, [Ok(0..bytes.len() as u32)]);
        let (places, values) = bytes.split_at(bytes.len() / 2);
        let places: Vec<u32> = bytemuck::pod_collect_to_vec(places);
        places.into_iter().zip(bytemuck::pod_collect_to_vec(values)).collect()
    };
    let call = async {
        let server = ServerStub::connect(&address, &credentials).await.unwrap();
        server.send(&frame, read).await.unwrap()
    };
    block_on(call).unwrap()
}

#[test]
fn a_refresh_gets_the_rows_that_the_step_has_changed_or_all_if_that_is_not_known() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "servers.shards = 1"]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    let step = |id| table.push(&[id], &[-1.0]).and(trainer.step()).unwrap();
    step(1);
    assert_eq!(refreshed(&job, table.name(), 1).len(), 1000);

    table.delete(&[1]).unwrap();
    step(700);
    let changed = refreshed(&job, table.name(), 2);
    assert!(changed.contains(&(1, 0.0)) && changed.contains(&(700, 1.0)) && changed.len() < 20);

    table.warm_start(&[5], &[5.0]).unwrap();
    step(2);
    assert_eq!(refreshed(&job, table.name(), 3).len(), 1000);
    step(2);
    assert!(refreshed(&job, table.name(), 4).len() < 20);
}

#[test]
fn an_offer_counts_only_if_it_is_confirmed_in_its_step() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "servers.replicas = 2"]);
    let trainer = job.trainer(0);
    let (table, ids, ones) = (scalars(&trainer), Vec::from_iter(0..100), [-1.0; 100]);
    table.offer(&ids, &ones);
    assert!(table.offered(&ids, &[-2.0; 100]).is_none());
    assert!(table.offered(&ids, &ones).unwrap().confirm());
    trainer.step().unwrap();
    assert_eq!(table.pull(&ids).unwrap(), [1.0; 100]);

    table.offer(&ids, &ones);
    let late = table.offered(&ids, &ones).unwrap();
    table.push(&ids, &[-10.0; 100]).and(trainer.step()).unwrap();
    assert!(!late.confirm());
    trainer.step().unwrap();
    assert_eq!(table.pull(&ids).unwrap(), [11.0; 100]);

    // After one in vain, it rests.
    table.offer(&ids, &ones);
    assert!(table.offered(&ids, &ones).is_none());
}
