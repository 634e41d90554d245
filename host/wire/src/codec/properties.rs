//! Every kind of field arrives as it was sent, and damage to it gives an error or some value.

use std::time::Duration;

use sateen_cases::{Case, check};
use sateen_model::store::{Conflict, Creation, Found, Op, StoreError};
use sateen_model::{
    Append, Change, Closing, Command, Conditions, ContainerId, Cursor, Epoch, Holders, Init, Kind,
    LaunchId, Layout, Learner, Message, Mode, News, Parameter, ParameterId, Pieces, Position,
    Precision, Progress, PushId, Reply, Request, ServerId, ServerState, ShardId, ShardMap, Slot,
    SlotShape, Stamp, Storage, Switch, Take, Trainer, TrainerId, VersionId,
};

use super::*;
use crate::{Notice, Order, Welcome};

/// Checks that `value` is read as it was written. Returns what is read after some damage.
fn packs<T: Serialize + DeserializeOwned>(case: &mut Case, value: &T) -> Vec<T> {
    let bytes = pack(value).unwrap();
    assert_eq!(pack(&unpack::<T>(&bytes).unwrap()).unwrap(), bytes);
    assert!(unpack::<T>(&bytes[..case.usize(..bytes.len())]).is_err());
    (0..8).filter_map(|_| unpack(&case.damage(&bytes)).ok()).collect()
}

fn trainer(case: &mut Case) -> Trainer {
    let [group, instance, incarnation] = [(); 3].map(|()| case.number() as u32);
    Trainer { id: TrainerId { group, instance }, incarnation }
}

fn precision(case: &mut Case) -> Precision {
    case.pick(&[Precision::Float32, Precision::Float16, Precision::Bfloat16])
}

fn map(case: &mut Case) -> ShardMap {
    let holders = case.list(2..6, |it| Holders {
        copies: (it.u64(..2)..it.u64(2..4)).map(ServerId).collect(),
        term: Epoch(it.number()),
        learner: it.maybe(|it| Learner { server: ServerId(4), since: Epoch(it.number()) }),
    });
    let addresses = (0..5).map(|id| (ServerId(id), case.text())).collect();
    ShardMap::new(Epoch(case.number()), holders, addresses).unwrap()
}

fn switch(case: &mut Case) -> Switch {
    let stack = case.list(..3, |it| VersionId(it.number()));
    Switch { number: case.number(), optimizer: case.text(), stack }
}

fn position(case: &mut Case) -> Position {
    let [step, size, piece, next] = [(); 4].map(|()| case.number());
    let again = case.list(..3, Case::number).into_iter().collect();
    let pieces = [(case.text(), Cursor { size, piece, next, again })].into();
    let (first_step, notes) = (case.number(), [(case.text(), case.text())].into());
    Position {
        step,
        trainers: case.list(..3, Case::number),
        pieces,
        first_step,
        notes,
        amendments: case.number(),
        dropped: [(case.text(), sateen_model::Dropped { generation: next, step })].into(),
    }
}

#[test]
fn stamps_callers_and_welcomes_arrive_as_they_were_sent() {
    check(500, |case| {
        let [sequence, settled, step, launch, staleness] = [(); 5].map(|()| case.number());
        let stamp = Stamp { id: PushId { trainer: trainer(case), sequence }, settled, step };
        packs(case, &stamp);
        let caller = LaunchId { id: ContainerId::new(&case.text(), case.u32(..)), launch };
        packs(case, &caller);
        let mode = case.pick(&[Mode::Sync, Mode::Async, Mode::Bounded { staleness }]);
        let (instances, trainer, map) = (case.u32(..), case.maybe(trainer), case.maybe(map));
        let sent =
            Welcome { mode, step, instances, trainer, map, launch, precedes_trainers: case.bool() };
        packs(case, &sent);
    });
}

#[test]
fn any_map_or_parameter_that_is_read_can_be_relied_on() {
    check(1000, |case| {
        let sent = map(case);
        for map in packs(case, &sent) {
            let mut shards = map.sharding().shards().chain([map.sharding().roster()]);
            assert!(shards.all(|shard| map.addresses().contains_key(&map.owner(shard))));
        }
        let table =
            Kind::Table { dim: case.u32(1..=65_536), init: Init::Normal { std: case.f32() } };
        let dense = Kind::Dense { shape: case.list(..4, |it| it.u64(1..1000)) };
        let (dtype, max_rows) = (precision(case), case.maybe(|it| it.u64(1..)));
        let (kind, storage) = case.pick(&[
            (table, Storage { dtype, max_rows, ..Storage::default() }),
            (dense, Storage::default()),
        ]);
        let sent =
            Parameter::new(&case.name(), &case.name(), kind).unwrap().stored_as(storage).unwrap();
        for parameter in packs(case, &sent) {
            assert!((1..=65_536).contains(&parameter.most_values_of_a_key()));
            assert_eq!(parameter.id(), ParameterId::of(parameter.name()));
        }
    });
}

#[test]
fn what_servers_are_asked_and_answer_arrives_as_it_was_sent() {
    check(500, |case| {
        let ([a, b, c, d], trainer) = ([(); 4].map(|()| case.number()), trainer(case));
        let pushed = case.list(..3, |it| ParameterId(it.number()));
        let pieces = Pieces { name: case.text(), size: a, piece: b, epochs: c };
        let requests = vec![
            Request::End(trainer, Progress { pushed: pushed.clone(), ..Progress::at(a) }),
            Request::Take(Take {
                trainer,
                turn: d,
                pieces,
                hand: sateen_model::Hand {
                    may_leave: case.bool(),
                    done: Some(a),
                    kept: vec![b, c],
                    wants_more: case.bool(),
                },
                has_pushed: case.bool(),
            }),
            Request::Exit { trainer, leaves: case.bool(), retracts: case.bool() },
            Request::Switch(switch(case)),
        ];
        packs(case, &requests);
        packs(case, &[Reply::Step(a), Reply::Piece { number: Some(b), step: c }]);
        let (pushed, switch) = (pushed.into_iter().collect(), case.maybe(switch));
        packs(
            case,
            &Closing { step: a, trainers: vec![trainer], pushed, switch, ..Closing::default() },
        );
        packs(case, &Append { at: a, end: b, start: Some((Epoch(c), d)), ..<Append>::default() });
        let slots = vec![Slot { name: case.text(), shape: SlotShape::Row, initial: case.f32() }];
        let candidate = Some(Ok((slots.clone(), Layout::new(VersionId(a), slots, None))));
        let faults = [(VersionId(b), case.text())].into();
        packs(case, &ServerState { candidate, faults, ..ServerState::default() });

        let start = position(case);
        packs(case, &start);
        let (shards, trainers) = (vec![ShardId(a as u32)], vec![trainer.id]);
        let text =
            json(&Order::Fill { shards, trainers, start, checkpoint: None, is_resumed: true })
                .unwrap();
        assert_eq!(json(&read_json::<Order>(text.as_str().into()).unwrap()).unwrap(), text);
        if let Err(error) = read_json::<Order>(case.damage(text.as_bytes())[..].into()) {
            assert!(error.to_string().ends_with("the JSON is wrong"));
        }
    });
}

#[test]
fn what_a_master_is_told_and_tells_arrives_as_it_was_sent() {
    check(500, |case| {
        let values = case.list(..3, |it| (it.text(), it.text())).into_iter().collect();
        let (message, number) = (Message { name: case.text(), values }, case.number());
        let (limit, change) =
            (Duration::from_secs(number), Change::Restart(vec![(case.text(), None)]));
        let commands = vec![
            Command::Save(case.text().into()),
            Command::Change { change, limit: Some(limit) },
            Command::Send { group: case.maybe(Case::name), message: message.clone(), limit },
            Command::Secret { name: case.text(), value: case.maybe(|it| it.bytes(..20)) },
        ];
        packs(case, &commands);
        let answer = Notice::Answer { message: number, outcome: Err(case.text()) };
        packs(case, &answer);
        let (levels, secrets) = ("warn,db=debug".parse().unwrap(), [(case.name(), number)].into());
        let conditions = Conditions { levels, secrets, ..Conditions::default() };
        packs(case, &News { conditions, message: Some((number, message)) });
    });
}

#[test]
fn what_the_store_is_asked_and_answers_arrives_as_it_was_sent() {
    check(1000, |case| {
        let (path, data, version) =
            (case.text(), case.bytes(..20), case.maybe(|it| it.number() as u32));
        let create = Op::create(&path, &data[..], Creation::EphemeralSequential);
        packs(case, &[create, Op::set(&path, &data[..], version), Op::delete(&path, version)]);
        let found = Found { data, children: case.list(..4, Case::text), ..Found::default() };
        let conflict = StoreError::Conflict(case.usize(..128), Conflict::Version);
        packs(case, &[Ok(None), Ok(Some(found)), Err(conflict), Err(StoreError::Lost(path))]);
    });
}
