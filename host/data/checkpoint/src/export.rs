//! Exports a checkpoint's weights as a safetensors file, in bounded memory.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use sateen_machine::{folder_of, replace_with};
use sateen_model::{self as model, Element, Init, Initial, Kind, Parameter};
use serde::Serialize;

use crate::sorter::Sorter;
use crate::{Checkpoint, CheckpointError, MANIFEST, RowBatch};

/// The bytes sorted in memory at a time. One merge sorts 2 GiB, each further one 64 times more.
const BATCH_BYTES: usize = 32 << 20;
const FAN_IN: usize = 64;
/// A tensor's bytes are buffered up to this size before they are written.
const WRITE_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The checkpoint is damaged, or cannot be exported.
    #[error(transparent)]
    Read(CheckpointError),
    #[error(transparent)]
    Write(CheckpointError),
}

/// The tensors that a parameter is exported as. A table has its ids, its weights, and any scales.
fn tensors_of(
    parameter: &Parameter,
    rows: usize,
    dtype: model::Dtype,
) -> Vec<(String, Dtype, Vec<usize>)> {
    let name = parameter.name();
    match parameter.kind() {
        Kind::Dense { shape } => {
            let dtype = match parameter.element() {
                Element::Bool => Dtype::BOOL,
                Element::Uint8 => Dtype::U8,
                Element::Int8 => Dtype::I8,
                Element::Int16 => Dtype::I16,
                Element::Int32 => Dtype::I32,
                Element::Int64 => Dtype::I64,
                Element::Float32 => Dtype::F32,
                Element::Float64 => Dtype::F64,
            };
            vec![(name.to_owned(), dtype, shape.iter().map(|&side| side as usize).collect())]
        }
        Kind::Table { .. } => {
            let (dtype, scale) = match dtype {
                model::Dtype::Float16 => (Dtype::F16, None),
                model::Dtype::Bfloat16 => (Dtype::BF16, None),
                model::Dtype::Int8 => {
                    (Dtype::I8, Some((format!("{name}.scale"), Dtype::F32, vec![rows])))
                }
                model::Dtype::Float32 => (Dtype::F32, None),
            };
            let ids = (format!("{name}.ids"), Dtype::I64, vec![rows]);
            let weights = (format!("{name}.weight"), dtype, vec![rows, parameter.width()]);
            [ids, weights].into_iter().chain(scale).collect()
        }
    }
}

impl Checkpoint {
    /// Verifies the checkpoint, and replaces `file` atomically with its export, whose rows are
    /// `dtype`. They are sorted in the folder of `file`, since the temporary one is often in memory.
    pub fn export(&self, file: &Path, dtype: model::Dtype) -> Result<(), ExportError> {
        let failed = |error: io::Error| ExportError::Write(CheckpointError::new(file, error));
        if file.exists() && (!file.is_file() || is_of_checkpoint(file)) {
            return Err(failed(io::Error::other("this is not a file that an export may replace")));
        }
        let parameters = Vec::from_iter(self.manifest.model().map(|it| &it.parameter));
        let mut names = Vec::from_iter(
            parameters.iter().flat_map(|it| tensors_of(it, 0, dtype)).map(|it| it.0),
        );
        names.sort_unstable();
        if let Some([name, _]) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            let reason = format!("two parameters would both be exported as `{name}`");
            return Err(ExportError::Read(CheckpointError::new(&self.path, reason)));
        }

        let places = BTreeMap::from_iter(parameters.iter().map(|it| it.id()).zip(0..));
        let mut sorter = Sorter::new(folder_of(file), BATCH_BYTES, FAN_IN);
        let mut counts = vec![0; parameters.len()];
        let read = self.read_all(|saved, RowBatch { keys, columns, .. }| {
            let place: usize = places[&saved.parameter.id()];
            counts[place] += keys.len();
            let (parameter, width) = (&saved.parameter, columns[0].len() / keys.len());
            let dtype = if parameter.is_table() { dtype } else { model::Dtype::Float32 };
            let mut aligned = vec![0u32; dtype.row_bytes(width).div_ceil(size_of::<u32>())];
            let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..dtype.row_bytes(width)];
            for (&key, weights) in keys.iter().zip(columns[0].chunks(width)) {
                if let Some(value) = dtype.overflow(weights) {
                    let why =
                        format!("{parameter} has {value} for id {key}, which {dtype} cannot hold");
                    return Err(CheckpointError::new(&self.path, why));
                }
                dtype.encode(weights, bytes);
                sorter.add(place, key as i64, bytes).map_err(CheckpointError::io(file))?;
            }
            Ok(())
        });
        read.map_err(
            |it| if it.path == file { ExportError::Write(it) } else { ExportError::Read(it) },
        )?;
        let lacks_slices =
            |(it, &keys): (&&Parameter, _)| !it.is_table() && keys as u64 != it.slices();
        if parameters.iter().zip(&counts).any(lacks_slices) {
            let how = "a dense tensor has other slices than the manifest says";
            return Err(ExportError::Read(CheckpointError::damaged(&self.path, how)));
        }

        let write = |to: &mut File| {
            // Those who can read the checkpoint can read the file.
            let mode = fs::metadata(self.path.join(MANIFEST))?.permissions().mode() | 0o600;
            to.set_permissions(Permissions::from_mode(mode))?;
            let tensors = Vec::from_iter(
                parameters.iter().zip(counts).map(|it| tensors_of(it.0, it.1, dtype)),
            );
            let ranges = write_header(to, &tensors, self.metadata()?)?;
            write_tensors(to, &ranges, sorter)
        };
        replace_with(file, write).map_err(failed)
    }

    /// The file's metadata: the step, and each table's initializer unless that is zeros.
    fn metadata(&self) -> serde_json::Result<BTreeMap<String, String>> {
        let mut about =
            BTreeMap::from([("step".to_owned(), self.manifest.position.step.to_string())]);
        for table in self.manifest.model().map(|saved| &saved.parameter) {
            let initial = Initial::of(table, self.manifest.seed);
            if initial.init != Init::Zeros {
                about.insert(format!("{}.initial", table.name()), serde_json::to_string(&initial)?);
            }
        }
        Ok(about)
    }
}

/// Writes the header, and returns where each parameter's tensors lie in the file. Order and padding
/// match the `safetensors` crate's writer, which needs each tensor in memory.
fn write_header(
    to: &mut File,
    tensors: &[Vec<(String, Dtype, Vec<usize>)>],
    about: BTreeMap<String, String>,
) -> io::Result<Vec<Vec<Range<u64>>>> {
    /// The `safetensors` crate would write the metadata in an order that differs from run to run.
    #[derive(Serialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        about: BTreeMap<String, String>,
        #[serde(flatten)]
        tensors: Metadata,
    }

    let mut order = Vec::from_iter(tensors.iter().flatten());
    order.sort_by_key(|(name, dtype, _)| (std::cmp::Reverse(*dtype), name));
    let (mut infos, mut offsets, mut end) = (Vec::new(), BTreeMap::new(), 0);
    for (name, dtype, shape) in order {
        let data_offsets = (end, end + shape.iter().product::<usize>() * dtype.bitsize() / 8);
        infos
            .push((name.clone(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets }));
        offsets.insert(name, data_offsets);
        end = data_offsets.1;
    }
    let described = Metadata::new(None, infos).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&Header { about, tensors: described })?;
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    to.write_all(&[&(header.len() as u64).to_le_bytes(), &header[..]].concat())?;
    let at = |offset: usize| (size_of::<u64>() + header.len() + offset) as u64;
    let place = |name: &String| at(offsets[name].0)..at(offsets[name].1);
    Ok(tensors.iter().map(|own| own.iter().map(|(name, ..)| place(name)).collect()).collect())
}

fn write_tensors(to: &File, places: &[Vec<Range<u64>>], sorter: Sorter) -> io::Result<()> {
    /// For each tensor of one parameter, its unwritten range of the file and its buffered bytes.
    type Unwritten = Vec<(Range<u64>, Vec<u8>)>;
    let flush = |tensors: &mut Unwritten| {
        for (left, bytes) in tensors {
            // A tensor of narrower elements is stored padded to a whole number of `f32` values.
            bytes.truncate((left.end - left.start) as usize);
            to.write_all_at(bytes, left.start)?;
            left.start += bytes.len() as u64;
            bytes.clear();
        }
        io::Result::Ok(())
    };
    let (mut current, mut tensors) = (None, Unwritten::new());
    sorter.drain(|head, weights| {
        if current.replace(head.parameter) != Some(head.parameter) {
            flush(&mut tensors)?;
            tensors =
                places[head.parameter as usize].iter().map(|at| (at.clone(), Vec::new())).collect();
        }
        match &mut tensors[..] {
            [(_, ids), (_, values), scales @ ..] => {
                let (row, scale) =
                    weights.split_at(weights.len() - scales.len() * size_of::<f32>());
                ids.extend(head.key.to_le_bytes());
                values.extend_from_slice(row);
                scales.iter_mut().for_each(|(_, scales)| scales.extend_from_slice(scale));
            }
            dense => dense.iter_mut().for_each(|(_, values)| values.extend_from_slice(weights)),
        }
        let is_due = tensors.iter().any(|(_, bytes)| bytes.len() >= WRITE_BYTES);
        if is_due { flush(&mut tensors) } else { Ok(()) }
    })?;
    flush(&mut tensors)
}

fn is_of_checkpoint(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    (name == MANIFEST || name.starts_with("shard-") || name.starts_with("plugin-"))
        && file.parent().is_some_and(super::folder::is_checkpoint)
}
