//! Adam on one thread: a server's own path through the sandbox, against a native SIMD loop.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use multiversion::multiversion;
use multiversion::target::selected_target;
use sateen_model::{
    Kind, Layout, Parameter, Part, PushId, ShardId, Sharding, Stamp, Trainer, VersionId,
};
use sateen_sandbox::{Plugin, Sandbox};
use sateen_storage::{Budget, LoadedVersions, Push, Room, Schema, Shard, Worker};

use crate::timing::{Spread, gradient, seconds};
use crate::workloads::DENSE;

const ROUNDS: u64 = 201;
/// torch.optim's defaults, which the plugin uses too.
const LR: f64 = 1e-3;
const BETAS: [f64; 2] = [0.9, 0.999];
const EPS: f64 = 1e-8;

/// The plugin's formula, in place, with the widest vectors that the processor has. Returns their
/// number of lanes.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn native(columns: &mut [Vec<f32>; 3], gradients: &[f32], updates: u64) -> usize {
    let [beta1, beta2] = BETAS;
    let correction1 = 1.0 - beta1.powf(updates as f64);
    let correction2 = (1.0 - beta2.powf(updates as f64)).sqrt();
    let [rate, eps, gain1, gain2] =
        [LR * correction2 / correction1, EPS * correction2, 1.0 - beta1, 1.0 - beta2]
            .map(|value| value as f32);
    let [weights, firsts, seconds] = columns;
    for (((weight, first), second), gradient) in
        weights.iter_mut().zip(firsts).zip(seconds).zip(gradients)
    {
        *first += gain1 * (gradient - *first);
        *second += gain2 * (gradient * gradient - *second);
        *weight -= rate * *first / (second.sqrt() + eps);
    }
    selected_target!().suggested_simd_width::<f32>().unwrap_or(1)
}

pub(crate) fn compare(sateen: &Path) -> Result<()> {
    let plugin = Sandbox::new(sateen)?.load_optimizer(&bundled_adam()?)?;
    let optimizer = plugin.configure(&BTreeMap::new())?;
    let parameter = Parameter::new("dense", "adam", Kind::Dense { shape: vec![DENSE as u64] })?;
    let keys: Vec<u64> = (0..parameter.slices()).collect();
    let schema = Arc::new(Schema {
        parameter,
        versions_of: LoadedVersions::new(Layout::new(
            VersionId(0),
            optimizer.slots().to_vec(),
            None,
        )),
        seed: 0,
    });
    let mut worker = Worker::default();
    worker.add(VersionId(0), Box::new(optimizer));
    let mut shard =
        Shard::new(ShardId(0), Sharding::new(1).context("no shards")?, &Budget::new(u64::MAX));
    shard.declare(&schema);
    let (zeros, gradient, purpose) = (vec![0.0; DENSE], gradient(DENSE), Default::default());
    let parts = [Part { keys: &keys, values: &gradient, ..Part::default() }];
    shard.initialize(&schema, Part { values: &zeros, ..parts[0] })?;
    let mut columns = [(); 3].map(|()| vec![0.0; DENSE]);

    // They take turns, so that both see the same machine.
    let (mut natives, mut sandboxed, mut lanes) = (Vec::new(), Vec::new(), 0);
    for step in 0..ROUNDS {
        natives.push(seconds(|| {
            lanes = native(&mut columns, &gradient, step + 1);
            Ok(())
        })?);
        let stamp = Stamp {
            id: PushId { trainer: Trainer::default(), sequence: step },
            settled: step,
            step,
        };
        let push = Push::new(schema.clone(), (stamp, &purpose), &parts, Room::default());
        sandboxed.push(seconds(|| Ok(shard.apply(&push, &mut worker)?))?);
    }
    let mut weights = vec![0.0; DENSE];
    shard.pull(&schema, &keys, &mut weights)?;
    ensure!(
        weights.iter().zip(&columns[0]).all(|(a, b)| (a - b).abs() < 1e-6),
        "the two computed different weights"
    );

    let (native, sandboxed) = (Spread::of(natives), Spread::of(sandboxed));
    println!("Adam over {DENSE} values on one thread, in ns a value");
    for (name, Spread { median, least, .. }) in
        [(&*format!("native, {lanes} lanes"), &native), ("sandbox", &sandboxed)]
    {
        let scale = 1e9 / DENSE as f64;
        println!("  {name:<18} {:8.3}  (least {:.3})", median * scale, least * scale);
    }
    println!("  {:<18} {:8.2}", "ratio", sandboxed.median / native.median);
    Ok(())
}

/// Compiling a plugin in a child process, and linking it.
pub(crate) fn load(sateen: &Path) -> Result<()> {
    let (sandbox, plugin) = (Sandbox::new(sateen)?, bundled_adam()?);
    let load = || seconds(|| Ok(sandbox.load_optimizer(&plugin).map(drop)?));
    let Spread { median, .. } = Spread::of((0..11).map(|_| load()).collect::<Result<_>>()?);
    println!("Loading the Adam plugin takes {:.0} ms", median * 1e3);
    Ok(())
}

fn bundled_adam() -> Result<Plugin> {
    Plugin::bundled("adam").context("adam is not bundled")
}
