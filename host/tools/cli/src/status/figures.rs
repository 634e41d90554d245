//! Where the time and the memory go: the trainers, the tables and the followers.

use std::cmp::Reverse;

use sateen_status::{Status, TableStatus, percent};

use super::{or_dash, seconds};
use crate::output::{bytes, table};

/// The most tables that are listed, the largest first. `--json` has all.
const LISTED: usize = 30;

/// Those of the three that have any row.
pub(super) fn tables(status: &Status) -> impl Iterator<Item = String> {
    let all = [trainers(status), parameters(status), followers(status)];
    all.into_iter().filter(|table| table.lines().count() > 1)
}

fn trainers(status: &Status) -> String {
    let rows = status.groups.iter().flat_map(|(group, own)| {
        own.instances.iter().filter_map(move |instance| {
            let it = instance.time?;
            let [a, b, c, d] = [it.compute, it.pulls, it.pushes, it.others].map(percent);
            Some([
                format!("{group}/{}", instance.id),
                format!("{:.1}", it.steps_per_second),
                a,
                b,
                c,
                d,
            ])
        })
    });
    table(["TRAINER", "STEPS/S", "COMPUTE", "PULLS", "PUSHES", "WAITING FOR OTHERS"], rows)
}

fn parameters(status: &Status) -> String {
    let mut all = Vec::from_iter(&status.parameters);
    all.sort_by_key(|(_, it)| Reverse(it.bytes));
    let row = |&(name, it): &(&String, &TableStatus)| {
        let growth = (it.bytes_per_second != 0.0 && !status.state.is_final()).then(|| {
            let sign = if it.bytes_per_second < 0.0 { '-' } else { '+' };
            format!("{sign}{}/s", bytes(it.bytes_per_second.abs() as u64))
        });
        let plugin = status.plugins.optimizers.get(&it.optimizer);
        [
            name.clone(),
            it.rows.to_string(),
            bytes(it.bytes),
            or_dash(growth),
            it.counts.admitted.to_string(),
            it.counts.evicted.to_string(),
            or_dash(it.missing.map(percent)),
            or_dash(plugin.map(|own| format!("{} ({})", it.optimizer, own.plugin))),
        ]
    };
    let header =
        ["TABLE", "ROWS", "BYTES", "GROWTH", "ADMITTED", "EVICTED", "MISSING", "OPTIMIZER"];
    let listed = table(header, all.iter().take(LISTED).map(row));
    match all.get(LISTED..).filter(|rest| !rest.is_empty()) {
        None => listed,
        Some(rest) => {
            let size = bytes(rest.iter().map(|(_, it)| it.bytes).sum());
            format!("{listed}\nand {} smaller tables of {size}, which --json lists", rest.len())
        }
    }
}

fn followers(status: &Status) -> String {
    let rows = status.followers.iter();
    let rows = rows.map(|(name, it)| [name.clone(), it.step.to_string(), seconds(it.age_seconds)]);
    table(["FOLLOWER", "STEP", "AGE"], rows)
}
