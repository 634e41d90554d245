//! Between the store's types and their Cap'n Proto form.

use capnp::Result;
use capnp::capability::Results;
use capnp::traits::Owned;
use sateen_model::store::{Conflict, Creation, Found, Op, Stat, StoreError};

use crate::sateen_capnp::{self as schema, lookup, op, reply};

/// Answers a call, encoding its result with `write`.
pub(super) fn answer<T: Owned + 'static, V>(
    mut results: Results<reply::Owned<T>>,
    outcome: std::result::Result<V, StoreError>,
    write: impl FnOnce(reply::Builder<'_, T>, V) -> Result<()>,
) -> Result<()> {
    write_reply(results.get(), outcome, write)
}

fn write_reply<T: Owned, V>(
    mut to: reply::Builder<'_, T>,
    outcome: std::result::Result<V, StoreError>,
    write: impl FnOnce(reply::Builder<'_, T>, V) -> Result<()>,
) -> Result<()> {
    match outcome {
        Ok(value) => write(to, value)?,
        Err(StoreError::Conflict(place, conflict)) => {
            let mut to = to.init_conflict();
            to.set_op(place as u32);
            to.set_kind(match conflict {
                Conflict::Missing => schema::Conflict::Missing,
                Conflict::Exists => schema::Conflict::Exists,
                Conflict::Version => schema::Conflict::Version,
                Conflict::HasChildren => schema::Conflict::HasChildren,
                Conflict::EphemeralParent => schema::Conflict::EphemeralParent,
            });
        }
        Err(StoreError::Invalid(why)) => to.set_invalid(why),
        Err(StoreError::Failed(why)) => to.set_failed(why),
        Err(StoreError::Lost(why)) => to.set_lost(why),
        Err(StoreError::Expired) => to.set_expired(()),
    }
    Ok(())
}

pub(super) fn read_reply<T: Owned, V>(
    from: reply::Reader<'_, T>,
    read: impl FnOnce(T::Reader<'_>) -> Result<V>,
) -> Result<std::result::Result<V, StoreError>> {
    Ok(Err(match from.which()? {
        reply::Done(done) => return read(done?).map(Ok),
        reply::Which::Conflict(conflict) => {
            let kind = match conflict.get_kind()? {
                schema::Conflict::Missing => Conflict::Missing,
                schema::Conflict::Exists => Conflict::Exists,
                schema::Conflict::Version => Conflict::Version,
                schema::Conflict::HasChildren => Conflict::HasChildren,
                schema::Conflict::EphemeralParent => Conflict::EphemeralParent,
            };
            StoreError::Conflict(conflict.get_op() as usize, kind)
        }
        reply::Invalid(why) => StoreError::Invalid(why?.to_string()?),
        reply::Failed(why) => StoreError::Failed(why?.to_string()?),
        reply::Lost(why) => StoreError::Lost(why?.to_string()?),
        reply::Expired(()) => StoreError::Expired,
    }))
}

pub(super) fn read_texts(from: capnp::text_list::Reader<'_>) -> Result<Vec<String>> {
    from.iter().map(|text| Ok(text?.to_string()?)).collect()
}

pub(super) fn write_found(mut to: lookup::Builder<'_>, found: &Found) -> Result<()> {
    to.set_exists(true);
    to.set_created(found.stat.created);
    to.set_modified(found.stat.modified);
    to.set_children_changed(found.stat.children_changed);
    to.set_version(found.stat.version);
    to.set_session(found.stat.session.unwrap_or(0));
    to.set_data(&found.data);
    to.set_children(&found.children[..])
}

pub(super) fn read_found(from: lookup::Reader<'_>) -> Result<Option<Found>> {
    let stat = Stat {
        created: from.get_created(),
        modified: from.get_modified(),
        children_changed: from.get_children_changed(),
        version: from.get_version(),
        session: Some(from.get_session()).filter(|&session| session != 0),
    };
    let (data, children) = (from.get_data()?.to_vec(), read_texts(from.get_children()?)?);
    Ok(from.get_exists().then_some(Found { stat, data, children }))
}

pub(super) fn write_op(mut to: op::Builder<'_>, op: &Op) {
    to.set_path(op.path());
    if let Op::Create { data, .. } | Op::Set { data, .. } = op {
        to.set_data(data);
    }
    if let Op::Set { version, .. } | Op::Delete { version, .. } | Op::Check { version, .. } = op {
        to.set_version(version.map_or(-1, i64::from));
    }
    match op {
        Op::Create { how, .. } => {
            let mut create = to.init_create();
            create.set_ephemeral(how.is_ephemeral());
            create.set_sequential(how.is_sequential());
        }
        Op::Set { .. } => to.set_set(()),
        Op::Delete { .. } => to.set_delete(()),
        Op::Check { .. } => to.set_check(()),
    }
}

pub(super) fn read_op(from: op::Reader<'_>) -> Result<Op> {
    let (path, data) = (from.get_path()?.to_str()?, from.get_data()?);
    let version = u32::try_from(from.get_version()).ok();
    Ok(match from.which()? {
        op::Create(create) => {
            let how = match (create.get_ephemeral(), create.get_sequential()) {
                (false, false) => Creation::Persistent,
                (true, false) => Creation::Ephemeral,
                (false, true) => Creation::Sequential,
                (true, true) => Creation::EphemeralSequential,
            };
            Op::create(path, data, how)
        }
        op::Set(()) => Op::set(path, data, version),
        op::Delete(()) => Op::delete(path, version),
        op::Check(()) => Op::check(path, version),
    })
}

#[cfg(test)]
mod properties {
    use sateen_property::{Case, check};

    use super::*;
    use crate::codec::properties::travels;

    #[test]
    fn operations_arrive_as_they_were_sent() {
        use Creation::*;
        check(1000, |case| {
            let (path, data, version) =
                (case.text(), case.bytes(..20), case.maybe(|it| it.number() as u32));
            let how = case.pick(&[Persistent, Ephemeral, Sequential, EphemeralSequential]);
            let op = case.pick(&[
                Op::create(&path, &data[..], how),
                Op::set(&path, data, version),
                Op::delete(&path, version),
                Op::check(&path, version),
            ]);
            travels::<op::Owned, _>(case, &op, |to| write_op(to, &op), read_op);
        });
    }

    fn found(case: &mut Case) -> Found {
        let [created, modified, children_changed, version] = [(); 4].map(|()| case.number());
        let (version, session) = (version as u32, case.maybe(|it| it.u64(1..)));
        let stat = Stat { created, modified, children_changed, version, session };
        Found { stat, data: case.bytes(..20), children: case.list(..4, Case::text) }
    }

    #[test]
    fn replies_arrive_as_they_were_sent() {
        use Conflict::*;
        check(1000, |case| {
            let conflict = case.pick(&[Missing, Exists, Version, HasChildren, EphemeralParent]);
            let outcomes = [
                Ok(None),
                Ok(Some(found(case))),
                Err(StoreError::Conflict(case.usize(..128), conflict)),
                Err(StoreError::Invalid(case.text())),
                Err(StoreError::Failed(case.text())),
                Err(StoreError::Lost(case.text())),
                Err(StoreError::Expired),
            ];
            let outcome = case.pick(&outcomes);
            travels::<reply::Owned<lookup::Owned>, _>(
                case,
                &outcome,
                |to| {
                    let written = write_reply(to, outcome.clone(), |to, found| {
                        found.map_or(Ok(()), |found| write_found(to.init_done(), &found))
                    });
                    written.unwrap();
                },
                |from| read_reply(from, read_found),
            );
        });
    }
}
