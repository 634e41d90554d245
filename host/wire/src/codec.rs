//! Converts between the generated types and the ones that other crates see.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use capnp::{Error, Result};
use sateen_model::{
    MAX_SHARDS, ParameterId, ParameterRef, Part, Precision, Purpose, PushId, ShardId, Stamp,
    Trainer, TrainerId,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Parcel;
use crate::sateen_capnp::{self, parcel, stamp, trainer};

/// The most parts in a message. Empty parts take no room, so its size does not bound their number.
const MAX_PARTS: u32 = 2 * MAX_SHARDS;

/// Cap'n Proto aligns data to eight bytes, so only a wrong length can fail here.
pub(crate) fn read_values(bytes: &[u8], precision: Precision) -> Result<Vec<f32>> {
    let wrong = || Error::failed(format!("{} bytes are no whole number of values", bytes.len()));
    precision.decode(bytes).ok_or_else(wrong)
}

pub(crate) fn read_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

pub(crate) fn pack(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| Error::failed(error.to_string()))
}

pub(crate) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| Error::failed(format!("a field is wrong: {error}")))
}

pub(crate) fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Error::failed(error.to_string()))
}

pub(crate) fn read_json<T: DeserializeOwned>(text: capnp::text::Reader<'_>) -> Result<T> {
    // Serde's own message could quote a secret.
    serde_json::from_slice(text.as_bytes()).map_err(|_| Error::failed("the JSON is wrong".into()))
}

pub(crate) fn write_trainer(mut to: trainer::Builder<'_>, trainer: Trainer) {
    to.set_group(trainer.id.group);
    to.set_instance(trainer.id.instance);
    to.set_incarnation(trainer.incarnation);
}

pub(crate) fn read_trainer(from: trainer::Reader<'_>) -> Trainer {
    let id = TrainerId { group: from.get_group(), instance: from.get_instance() };
    Trainer { id, incarnation: from.get_incarnation() }
}

pub(crate) fn write_parcel(mut to: parcel::Builder<'_>, parcel: &Parcel<&Part>) -> Result<()> {
    to.set_step(parcel.step);
    to.set_parameter(parcel.parameter.id.0);
    to.set_generation(parcel.parameter.generation);
    to.set_precision(match parcel.precision {
        Precision::Float16 => sateen_capnp::Precision::Float16,
        Precision::Bfloat16 => sateen_capnp::Precision::Bfloat16,
        _ => sateen_capnp::Precision::Float32,
    });
    if parcel.purpose != Purpose::default() {
        to.set_purpose(&pack(&parcel.purpose)?);
    }
    let mut parts = to.reborrow().init_parts(parcel.parts.len() as u32);
    for (part, place) in parcel.parts.iter().zip(0..) {
        let mut to = parts.reborrow().get(place);
        to.set_shard(part.shard.0);
        to.set_index(part.index);
        to.set_keys(part.keys.len() as u32);
        to.set_values(part.values.len() as u32);
    }
    let value_bytes = |part: &Part| part.values.len() * parcel.precision.bytes();
    let bytes = parcel.parts.iter().map(|part| size_of_val(&part.keys[..]) + value_bytes(part));
    let mut bulk = to.init_bulk(bytes.sum::<usize>() as u32);
    let mut next = |bytes| bulk.split_off_mut(..bytes).unwrap_or_default();
    for Part { keys, .. } in &parcel.parts {
        next(size_of_val(&keys[..])).copy_from_slice(bytemuck::cast_slice(keys));
    }
    for part in parcel.parts.iter().filter(|part| !part.values.is_empty()) {
        parcel.precision.encode_into(&part.values, next(value_bytes(part)));
    }
    Ok(())
}

pub(crate) fn read_parcel(from: parcel::Reader<'_>) -> Result<Parcel> {
    let parts = from.get_parts()?;
    if parts.len() > MAX_PARTS {
        return Err(Error::failed(format!("a message can hold at most {MAX_PARTS} parts")));
    }
    let precision = match from.get_precision()? {
        sateen_capnp::Precision::Float32 => Precision::Float32,
        sateen_capnp::Precision::Float16 => Precision::Float16,
        sateen_capnp::Precision::Bfloat16 => Precision::Bfloat16,
    };
    let short = || Error::failed("a parcel has fewer bytes than its parts need".into());
    let key_bytes = parts.iter().map(|part| part.get_keys() as usize * size_of::<u64>()).sum();
    let (mut keys, mut values) = from.get_bulk()?.split_at_checked(key_bytes).ok_or_else(short)?;
    let parts = parts.iter().map(|part| {
        let keys =
            keys.split_off(..part.get_keys() as usize * size_of::<u64>()).ok_or_else(short)?;
        let values = values.split_off(..part.get_values() as usize * precision.bytes());
        Ok(Part {
            shard: ShardId(part.get_shard()),
            index: part.get_index(),
            keys: bytemuck::pod_collect_to_vec(keys),
            values: read_values(values.ok_or_else(short)?, precision)?,
        })
    });
    Ok(Parcel {
        step: from.get_step(),
        parameter: ParameterRef {
            id: ParameterId(from.get_parameter()),
            generation: from.get_generation(),
        },
        precision,
        purpose: if from.has_purpose() { unpack(from.get_purpose()?)? } else { Purpose::default() },
        parts: parts.collect::<Result<_>>()?,
    })
}

pub(crate) fn write_stamp(mut to: stamp::Builder<'_>, stamp: Stamp) {
    to.set_sequence(stamp.id.sequence);
    to.set_settled(stamp.settled);
    to.set_step(stamp.step);
    write_trainer(to.init_trainer(), stamp.id.trainer);
}

pub(crate) fn read_stamp(from: stamp::Reader<'_>) -> Result<Stamp> {
    let id = PushId { trainer: read_trainer(from.get_trainer()?), sequence: from.get_sequence() };
    Ok(Stamp { id, settled: from.get_settled(), step: from.get_step() })
}

#[cfg(test)]
mod properties;
