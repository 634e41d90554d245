//! Writes a checkpoint's weights as a safetensors file.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use safetensors::{Dtype, View};
use sateen_model::{Kind, Parameter};

use super::{Checkpoint, CheckpointError, Result, manifest};
use crate::block::Records;

/// All weights of a checkpoint, in memory.
pub struct Export<'a> {
    checkpoint: &'a Checkpoint,
    tensors: BTreeMap<String, Tensor>,
}

struct Tensor {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl View for &Tensor {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.bytes)
    }

    fn data_len(&self) -> usize {
        self.bytes.len()
    }
}

/// A parameter's keys, each with the start of its weights.
#[derive(Default)]
struct Gathered {
    keys: Vec<(i64, usize)>,
    weights: Vec<f32>,
}

impl Checkpoint {
    /// Verifies the checkpoint, and gathers its weights.
    pub fn export(&self) -> Result<Export<'_>> {
        let mut gathered: BTreeMap<_, Gathered> = BTreeMap::new();
        self.read_all(|saved, Records { keys, columns, .. }| {
            let all = gathered.entry(saved.parameter.id()).or_default();
            let starts = (all.weights.len()..).step_by(saved.parameter.width());
            all.keys.extend(keys.iter().map(|&key| key as i64).zip(starts));
            all.weights.extend_from_slice(&columns[0]);
        })?;

        let mut tensors = BTreeMap::new();
        for saved in self.manifest.parameters() {
            let all = gathered.remove(&saved.parameter.id()).unwrap_or_default();
            for (name, tensor) in all.into_tensors(&saved.parameter) {
                if tensors.insert(name.clone(), tensor).is_some() {
                    let reason = format!("two parameters would both be exported as `{name}`");
                    return Err(CheckpointError::new(&self.path, reason));
                }
            }
        }
        Ok(Export { checkpoint: self, tensors })
    }
}

impl Gathered {
    fn into_tensors(mut self, parameter: &Parameter) -> Vec<(String, Tensor)> {
        self.keys.sort_unstable();
        let mut bytes = Vec::with_capacity(size_of_val(&self.weights[..]));
        for &(key, start) in &self.keys {
            let weights = &self.weights[start..][..parameter.values_of(&[key as u64])];
            bytes.extend_from_slice(bytemuck::cast_slice(weights));
        }
        let (name, rows) = (parameter.name(), self.keys.len());
        match parameter.kind() {
            Kind::Dense { shape } => {
                let shape = shape.iter().map(|&side| side as usize).collect();
                vec![(name.to_owned(), Tensor { dtype: Dtype::F32, shape, bytes })]
            }
            Kind::Table { .. } => {
                let ids = self.keys.iter().flat_map(|(id, _)| id.to_le_bytes()).collect();
                let ids = Tensor { dtype: Dtype::I64, shape: vec![rows], bytes: ids };
                let weight =
                    Tensor { dtype: Dtype::F32, shape: vec![rows, parameter.width()], bytes };
                vec![(format!("{name}.ids"), ids), (format!("{name}.weight"), weight)]
            }
        }
    }
}

impl Export<'_> {
    /// Replaces `file` whole, or leaves it as it was.
    pub fn write(&self, file: &Path) -> Result<()> {
        let Checkpoint { path, manifest, .. } = self.checkpoint;
        if file.exists() && (!file.is_file() || is_of_checkpoint(file)) {
            return Err(CheckpointError::new(
                file,
                "this is not a file that an export may replace",
            ));
        }
        let metadata = HashMap::from([("step".to_owned(), manifest.step.to_string())]);
        safetensors::serialize_to_file(&self.tensors, Some(metadata), file)
            .map_err(|error| CheckpointError::new(file, error))?;
        // The library leaves the file private. Let those read it who can read the checkpoint.
        let mode =
            fs::metadata(path.join(manifest::FILE)).map(|of| of.permissions().mode() | 0o600);
        mode.and_then(|mode| fs::set_permissions(file, Permissions::from_mode(mode)))
            .map_err(CheckpointError::io(file))
    }
}

fn is_of_checkpoint(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    (name == manifest::FILE || name.starts_with("shard-") || name.starts_with("plugin-"))
        && file.parent().is_some_and(super::folder::is_checkpoint)
}
