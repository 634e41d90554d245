//! Names what holds a job back.

use std::collections::BTreeMap;

use sateen_model::ContainerId;

use crate::{Bottleneck, BottleneckKind, ServerShards, TableStatus, TrainerTime};

/// From this share of the trainers' time on, waiting for each other counts.
const MUCH_WAITING: f64 = 0.25;
/// Servers below this load have time to spare, so more would not help. `autoscale` agrees.
const IDLE: f64 = 0.5;
/// Memory counts if it will be full within the first time, or within the second once half is used.
const SOON_SECONDS: (f64, f64) = (600.0, 3600.0);
/// A server refuses new rows a little before its limit.
const FULL: f64 = 0.95;

type Trainers = BTreeMap<ContainerId, TrainerTime>;

impl Bottleneck {
    /// `None` while nothing is known of the trainers, and memory is no concern. `absent` is a
    /// trainer that should be at work, and has told nothing.
    pub fn of(
        trainers: &Trainers,
        absent: Option<&ContainerId>,
        servers: &BTreeMap<u32, ServerShards>,
        tables: &BTreeMap<String, TableStatus>,
    ) -> Option<Self> {
        let named = |kind| move |text| Self { kind, text };
        let memory = memory(servers, tables).map(named(BottleneckKind::Memory));
        memory.or_else(|| straggler(trainers, absent).map(named(BottleneckKind::Straggler))).or_else(|| {
            let (waiting, compute) = (mean(trainers.values(), TrainerTime::servers)?, mean(trainers.values(), |it| it.compute)?);
            Some(match waiting > compute {
                true => named(BottleneckKind::Servers)(slow_servers(waiting, servers)),
                false => named(BottleneckKind::Compute)(format!(
                    "The trainers' own compute takes {} of their time, so speed up the model or its data loading, or add trainers.",
                    percent(compute)
                )),
            })
        })
    }
}

/// A share from 0 to 1, as users read it.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn mean<'a>(
    all: impl Iterator<Item = &'a TrainerTime>,
    figure: impl Fn(&TrainerTime) -> f64,
) -> Option<f64> {
    let (sum, count) = all.fold((0.0, 0.0), |(sum, count), it| (sum + figure(it), count + 1.0));
    (count > 0.0).then_some(sum / count)
}

fn memory(
    servers: &BTreeMap<u32, ServerShards>,
    tables: &BTreeMap<String, TableStatus>,
) -> Option<String> {
    let left = |it: &ServerShards| {
        let used = it.used_bytes as f64 / it.limit_bytes as f64;
        let soon = if used < 0.5 { SOON_SECONDS.0 } else { SOON_SECONDS.1 };
        (used >= FULL).then_some(0.0).or(it.full_in_seconds.filter(|&left| left < soon))
    };
    let lefts = servers.iter().filter_map(|(id, it)| Some((id, left(it)?)));
    let (id, left) = lefts.min_by(|a, b| a.1.total_cmp(&b.1))?;
    let when = match left {
        0.0 => "is full".into(),
        ..100.0 => format!("will be full in about {:.0} seconds", (left / 10.0).ceil() * 10.0),
        _ => format!("will be full in about {:.0} minutes", left / 60.0),
    };
    let size = |it: &TableStatus| if left > 0.0 { it.bytes_per_second } else { it.bytes as f64 };
    let table =
        tables.iter().filter(|it| size(it.1) > 0.0).max_by(|a, b| size(a.1).total_cmp(&size(b.1)));
    let or = table.map(|(name, _)| format!(", or limit the rows of the table `{name}`"));
    Some(format!(
        "The memory of servers/{id} {when}, so give the servers more memory or more machines{}.",
        or.unwrap_or_default()
    ))
}

fn straggler(trainers: &Trainers, absent: Option<&ContainerId>) -> Option<String> {
    let all = |figure: fn(&TrainerTime) -> f64| mean(trainers.values(), figure);
    let (waiting, for_servers) = (all(|it| it.others)?, all(TrainerTime::servers)?);
    if let Some(id) = absent.filter(|_| waiting >= MUCH_WAITING && waiting > for_servers) {
        return Some(format!(
            "The trainers wait {} of their time for {id}, which is not training yet, so see its state and its log.",
            percent(waiting)
        ));
    }
    // It waits for a trainer that is about to leave, or for a piece.
    if trainers.len() == 1 && waiting > 0.5 {
        return Some(format!(
            "The trainer waits {} of its time for a piece or for a trainer that has left, so see the job's events.",
            percent(waiting)
        ));
    }
    let advice = "so check its machine and its data, or give it less to do";
    let least = |figure: fn(&TrainerTime) -> f64| {
        let (id, own) = trainers.iter().min_by(|a, b| figure(a.1).total_cmp(&figure(b.1)))?;
        let rest = trainers.iter().filter(move |it| it.0 != id).map(|it| it.1);
        Some((id, own, mean(rest.clone(), figure)?, rest))
    };
    let (id, own, waiting, rest) = least(|it| it.others)?;
    // Where the servers are slow, a trainer also waits for another that waits for them.
    if waiting >= MUCH_WAITING && waiting > mean(rest, TrainerTime::servers)? {
        let share = percent(waiting);
        return Some(match own.others < waiting / 2.0 {
            true => format!(
                "{id} is a straggler, for which the other trainers wait {share} of their time, {advice}."
            ),
            false => format!(
                "The trainers wait for each other in turn, {share} of their time, so even out their batches, allow them more staleness, or under DDP check their network."
            ),
        });
    }
    // In async mode nobody waits for it.
    let (id, own, usual, _) = least(|it| it.steps_per_second)?;
    (own.steps_per_second < usual / 3.0 && usual > 1.0 && own.compute > 0.5).then(|| {
        let share = percent(own.steps_per_second / usual);
        if share == "0%" {
            return format!("{id} is a straggler, which has all but stopped taking steps, so see its log.");
        }
        format!("{id} is a straggler, which takes {share} as many steps as the other trainers, {advice}.")
    })
}

fn slow_servers(waiting: f64, servers: &BTreeMap<u32, ServerShards>) -> String {
    let advice = match servers.iter().max_by(|a, b| a.1.load.total_cmp(&b.1.load)) {
        Some((id, it)) if it.load >= IDLE => {
            format!(
                "and servers/{id} has a load of {}, so add servers, or give them more CPUs",
                percent(it.load)
            )
        }
        _ => "which have time to spare, so use larger batches or look-ahead, and check the network"
            .into(),
    };
    format!(
        "The trainers spend {} of their time waiting for the servers, {advice}.",
        percent(waiting)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Beside three trainers, a fourth is absent. Each has its shares of compute and of waiting for others, and its steps a second.
    fn text(
        trainers: &[(f64, f64, f64)],
        load: f64,
        (used_bytes, left): (u64, Option<f64>),
    ) -> String {
        let time = |(instance, &(compute, others, steps_per_second))| {
            let pulls = 1.0 - compute - others;
            (
                ContainerId::new("w", instance),
                TrainerTime { compute, others, pulls, pushes: 0.0, steps_per_second },
            )
        };
        let server = ServerShards {
            owned: 1,
            copies: 1,
            used_bytes,
            limit_bytes: 100,
            load,
            full_in_seconds: left,
        };
        let table =
            |bytes, bytes_per_second| TableStatus { bytes, bytes_per_second, ..Default::default() };
        let tables = [("large".into(), table(9, 0.0)), ("growing".into(), table(1, 1.0))].into();
        let found = Bottleneck::of(
            &(0..).zip(trainers).map(time).collect(),
            Some(&ContainerId::new("w", 9)).filter(|_| trainers.len() == 3),
            &[(0, server)].into(),
            &tables,
        );
        found.map(|it| it.text).unwrap_or_default()
    }

    #[test]
    fn each_kind_of_job_gets_its_sentence() {
        let (roomy, slow) = ((10, None), (0.9, 0.0, 5.0));
        assert_eq!(text(&[], 0.0, roomy), "");
        for (found, words) in [
            (text(&[slow, (0.8, 0.1, 5.0)], 0.9, roomy), "own compute takes 85%"),
            (text(&[(0.1, 0.8, 5.0), slow], 0.1, roomy), "w/1 is a straggler, for which"),
            (text(&[slow, (0.2, 0.0, 50.0)], 0.9, roomy), "w/0 is a straggler, which takes 10%"),
            (text(&[(0.5, 0.45, 5.0), (0.55, 0.4, 5.0)], 0.1, roomy), "in turn"),
            (text(&[(0.1, 0.3, 5.0), (0.1, 0.0, 5.0)], 0.9, roomy), "load of 90%, so add servers"),
            (text(&[(0.0, 1.0, 0.0); 3], 0.1, roomy), "for w/9, which is not training yet"),
            (text(&[(0.2, 0.0, 5.0)], 0.1, roomy), "time to spare"),
            (text(&[slow], 0.1, (10, Some(2000.0))), "own compute"),
            (
                text(&[slow], 0.1, (60, Some(2000.0))),
                "about 33 minutes, so give the servers more memory or more machines, or limit the rows of the table `growing`",
            ),
            (
                text(&[], 0.1, (99, None)),
                "is full, so give the servers more memory or more machines, or limit the rows of the table `large`",
            ),
        ] {
            assert!(found.contains(words), "{found}");
        }
    }
}
