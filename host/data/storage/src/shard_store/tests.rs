use sateen_model::{
    ActivePlugin, Epoch, Holders, Kind, OptimizerPlan, Part, ShardMap, Slot, SlotShape, Switch,
    VersionId,
};

use super::*;
use crate::{Pull, Worker};

fn first_plan() -> OptimizerPlan {
    OptimizerPlan::first(&[("o".into(), ActivePlugin::default())].into())
}

/// The owner of a job's one shard, as far as it has heard.
fn owner() -> ShardStore {
    let (id, sharding) = (ServerId(0), Sharding::new(1).unwrap());
    let it = ShardStore::new(id, Mode::Sync, 0, sharding, u64::MAX);
    it.follow(&first_plan(), &[], |_| Ok(Default::default())).unwrap();
    let holders = vec![Holders { copies: vec![id], term: Epoch(1), learner: None }; 2];
    it.install(&ShardMap::new(Epoch(1), holders, [(id, "a".into())].into()).unwrap().into());
    it
}

#[test]
fn an_owner_that_has_missed_a_swap_sends_the_step_on_to_its_successor() {
    let switch = Switch { number: 2, optimizer: "o".into(), stack: vec![VersionId(7)] };
    let closing = Closing { switch: Some(switch), ..Closing::default() };
    let closed = owner().close(&[ShardId(0)], &closing, &mut Worker::default());
    assert_eq!(closed, Err(Refusal::StaleMap.into()));
}

#[test]
fn an_owner_that_has_missed_initial_values_sends_a_pull_on_to_its_successor() {
    let (it, dense) = (owner(), Parameter::new("w", "o", Kind::Dense { shape: vec![1] }).unwrap());
    it.declare(ShardId(0), &dense).unwrap();
    let (schema, parts) =
        (it.schema(dense.id()).unwrap(), &[Part { keys: &[0], ..Part::default() }]);
    let mut pulls = [Pull { schema, step: 0, parts, to: &mut [0.0], refusal: None }];
    it.pull(&mut pulls).unwrap();
    assert_eq!(pulls[0].refusal, Some(Refusal::StaleMap));
}

#[test]
fn a_candidate_takes_memory_only_if_all_its_slots_fit_and_the_last_one_has_made_way() {
    let (it, shape) = (owner(), vec![1000]);
    let dense = Parameter::new("w", "o", Kind::Dense { shape }).unwrap();
    it.declare(ShardId(0), &dense).unwrap();
    let part = Part { keys: &[0], values: &[0.0; 1000], ..Part::default() };
    it.initialize(&it.schema(dense.id()).unwrap(), part).unwrap();
    let (before, mut plan) = (it.budget.used(), first_plan());
    it.budget.set_limit(before + 7000);
    let mut fits = |slots: usize| {
        plan.revision += 1;
        let mut version = plan.by_name["o"].running().clone();
        (version.id, version.layout) = (VersionId(100 + plan.revision), None);
        plan.candidate = Some(("o".into(), version));
        let slot = |it| Slot { name: format!("s{it}"), shape: SlotShape::Element, initial: 0.0 };
        it.follow(&plan, &[], |_| Ok(((0..slots).map(slot).collect(), Vec::new()))).unwrap();
        it.server_state().candidate.unwrap().is_ok()
    };
    assert_eq!((fits(2), it.budget.used()), (false, before));
    assert!(fits(1) && fits(1));
}
