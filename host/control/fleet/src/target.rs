//! Computes where each shard's copies should be: evenly spread, on different nodes, and with as few
//! moves as that allows.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::ServerId;

/// For each shard, its owner and then its backups.
pub(crate) type Target = Vec<Vec<ServerId>>;

struct Draft<'a> {
    /// The servers that have each shard now, or are being sent it.
    present: &'a [Vec<ServerId>],
    nodes: &'a BTreeMap<ServerId, usize>,
    target: Target,
    held: BTreeMap<ServerId, BTreeSet<usize>>,
}

/// `nodes` maps the usable servers to their nodes. Without `balances`, only necessary moves happen.
pub(crate) fn target(
    present: &[Vec<ServerId>],
    nodes: &BTreeMap<ServerId, usize>,
    replicas: usize,
    balances: bool,
) -> Target {
    let held = nodes.keys().map(|&server| (server, BTreeSet::new())).collect();
    let mut draft = Draft { present, nodes, target: vec![Vec::new(); present.len()], held };
    for (shard, servers) in present.iter().enumerate() {
        servers.iter().filter(|it| nodes.contains_key(it)).for_each(|&it| draft.add(shard, it));
    }
    let wanted = replicas.min(nodes.len());
    let apart = if balances { BTreeSet::from_iter(nodes.values()).len().min(wanted) } else { 0 };
    for shard in 0..present.len() {
        // Drop copies until the shard has room for one on each further node that it needs.
        while draft.target[shard].len() + apart.saturating_sub(draft.spread(shard, None)) > wanted {
            draft.shed(shard);
        }
    }
    for shard in 0..present.len() {
        while draft.target[shard].len() < wanted {
            draft.fill(shard);
        }
    }
    // Repeat, since a move can unblock a server, and recomputing must give this same target.
    while balances && draft.balance_copies() {}
    draft.choose_owners(balances);
    draft.target
}

impl Draft<'_> {
    fn add(&mut self, shard: usize, server: ServerId) {
        self.target[shard].push(server);
        self.held.entry(server).or_default().insert(shard);
    }

    fn remove(&mut self, shard: usize, server: ServerId) {
        self.target[shard].retain(|&other| other != server);
        self.held.entry(server).or_default().remove(&shard);
    }

    /// How many nodes a shard is on, after `change` has moved a copy from one server to another.
    fn spread(&self, shard: usize, change: Option<(ServerId, ServerId)>) -> usize {
        let moved = |&it: &ServerId| change.filter(|change| change.0 == it).map_or(it, |it| it.1);
        BTreeSet::from_iter(self.target[shard].iter().map(|it| self.nodes[&moved(it)])).len()
    }

    /// How many of the shard's copies are on the node of `server`.
    fn beside(&self, shard: usize, server: ServerId) -> usize {
        self.target[shard].iter().filter(|it| self.nodes[it] == self.nodes[&server]).count()
    }

    fn shed(&mut self, shard: usize) {
        let copies = self.target[shard].iter().copied();
        let worst = copies.max_by_key(|&it| (self.beside(shard, it), self.held[&it].len()));
        worst.into_iter().for_each(|server| self.remove(shard, server));
    }

    fn fill(&mut self, shard: usize) {
        let others = self.held.iter().filter(|(_, held)| !held.contains(&shard));
        // The hash breaks ties, so that a server does not share all its shards with one other.
        let best = others.min_by_key(|&(&it, held)| {
            (self.beside(shard, it), held.len(), sateen_model::mix(it.0 ^ (shard as u64) << 32))
        });
        best.map(|(&server, _)| server).into_iter().for_each(|server| self.add(shard, server));
    }

    /// Moves one copy at a time from the fullest server that can give one to the emptiest.
    /// Returns whether any has moved.
    fn balance_copies(&mut self) -> bool {
        let (mut stuck, mut has_moved) = (BTreeSet::new(), false);
        loop {
            let mut servers = Vec::from_iter(self.held.iter().map(|(&it, held)| (held.len(), it)));
            servers.sort();
            let Some(&(most, from)) = servers.iter().rfind(|(_, it)| !stuck.contains(it)) else {
                return has_moved;
            };
            let mut emptier = servers.iter().take_while(|(held, _)| held + 1 < most);
            match emptier.find_map(|&(_, to)| Some((self.cheapest(from, to)?, to))) {
                Some((shard, to)) => {
                    self.remove(shard, from);
                    self.add(shard, to);
                    has_moved = true;
                }
                None => _ = stuck.insert(from),
            }
        }
    }

    /// The shard that is cheapest to move, among those that would not end up on fewer nodes.
    fn cheapest(&self, from: ServerId, to: ServerId) -> Option<usize> {
        let movable = self.held[&from].difference(&self.held[&to]).copied();
        let apart = |&it: &usize| {
            self.nodes[&from] == self.nodes[&to]
                || self.spread(it, Some((from, to))) >= self.spread(it, None)
        };
        let has = |shard: usize, server| self.present[shard].contains(&server);
        let moved = |shard: usize| self.target[shard].iter().filter(|&&it| !has(shard, it)).count();
        movable.filter(apart).min_by_key(|&it| (!has(it, to), has(it, from), moved(it)))
    }

    /// Keeps each shard's owner, unless that owns at least two shards more than a backup does.
    fn choose_owners(&mut self, balances: bool) {
        let mut owned = BTreeMap::from_iter(self.nodes.keys().map(|&server| (server, 0)));
        let count =
            |owned: &mut BTreeMap<_, i32>, server, by| *owned.entry(server).or_default() += by;
        self.target
            .iter()
            .flat_map(|copies| copies.first())
            .for_each(|&it| count(&mut owned, it, 1));
        let mut has_changed = balances;
        while std::mem::take(&mut has_changed) {
            for copies in &mut self.target {
                let least = (1..copies.len()).min_by_key(|&place| owned[&copies[place]]);
                if let Some(place) = least.filter(|&it| owned[&copies[it]] + 1 < owned[&copies[0]])
                {
                    count(&mut owned, copies[0], -1);
                    count(&mut owned, copies[place], 1);
                    copies.swap(0, place);
                    has_changed = true;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(count: u64, nodes: usize) -> BTreeMap<ServerId, usize> {
        (0..count).map(|it| (ServerId(it), it as usize % nodes)).collect()
    }

    fn copied(from: &Target, to: &Target) -> usize {
        from.iter()
            .zip(to)
            .map(|(from, to)| to.iter().filter(|it| !from.contains(it)).count())
            .sum()
    }

    fn held(target: &Target, server: u64) -> usize {
        target.iter().filter(|copies| copies.contains(&ServerId(server))).count()
    }

    #[test]
    fn only_the_shards_that_must_move_do() {
        for replicas in [1, 2] {
            let two = target(&vec![vec![]; 64], &servers(2, 1), replicas, true);
            let five = target(&two, &servers(5, 1), replicas, true);
            let three = target(&five, &servers(3, 1), replicas, true);
            assert_eq!(copied(&two, &five), (2..5).map(|it| held(&five, it)).sum::<usize>());
            assert_eq!(copied(&five, &three), (3..5).map(|it| held(&five, it)).sum::<usize>());
            assert_eq!(copied(&two, &five), [38, 76][replicas - 1]);
        }
    }

    #[test]
    fn copies_are_even_and_apart_and_then_stay_where_they_are() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (replicas, mut now) = (random.usize(1..4), vec![vec![]; 64]);
            for _ in 0..4 {
                let (count, nodes) = (random.u64(replicas as u64..9), random.usize(1..4));
                let all = servers(count, nodes);
                now = target(&now, &all, replicas, true);
                for copies in &now {
                    assert_eq!(BTreeSet::from_iter(copies).len(), replicas, "seed {seed}");
                    let on = BTreeSet::from_iter(copies.iter().map(|it| all[it]));
                    assert_eq!(on.len(), replicas.min(nodes), "seed {seed}");
                }
                if (count as usize).is_multiple_of(nodes) {
                    let held = || (0..count).map(|server| held(&now, server));
                    assert!(held().max().unwrap() <= held().min().unwrap() + 2, "seed {seed}");
                }
                assert_eq!(copied(&now, &target(&now, &all, replicas, true)), 0, "seed {seed}");
            }
        }
    }
}
