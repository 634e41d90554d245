//! Writes the function that updates a batch.
//!
//! What is the same for the whole batch is computed first, as `f64`. All else is four `f32` at a
//! time. A value that is left over fills all four lanes and goes through the same instructions, so
//! no result depends on where a batch ends.

use wasm_encoder::{BlockType, Function, InstructionSink, MemArg, ValType};

use super::graph::{Graph, Level, Node};
use super::instructions::{Operation, splat};

/// The function's arguments. It turns `VALUES` and `WIDTH` into bytes.
const SCALARS: u32 = 0;
const COLUMNS: u32 = 1;
const VALUES: u32 = 2;
const WIDTH: u32 = 3;
/// Offsets in bytes: of the next value, of the row's first, of its end, and of a per-row slot's value.
const NEXT: u32 = 4;
const START: u32 = 5;
const END: u32 = 6;
const ROW: u32 = 7;
/// Then come each column's address, each node's `f64`, and `UNROLL` vectors for each node.
const ADDRESSES: u32 = 8;

const LANES: usize = 4;
/// The host checks the time limit in each turn of a loop. This many vectors in a turn hide that.
const UNROLL: usize = 4;

struct Kernel<'a> {
    graph: &'a Graph,
    body: Function,
    /// The highest level that is known before a loop over values begins.
    known: Level,
}

pub(super) fn at(offset: usize) -> MemArg {
    MemArg { offset: offset as u64, align: 0, memory_index: 0 }
}

pub(super) fn of(graph: &Graph) -> Function {
    let (nodes, columns) = (graph.nodes.len() as u32, graph.columns() as u32);
    let body = Function::new([
        (ADDRESSES - NEXT + columns, ValType::I32),
        (nodes, ValType::F64),
        (UNROLL as u32 * nodes, ValType::V128),
    ]);
    let mut kernel = Kernel { graph, body, known: Level::Batch };
    kernel.begin();
    let has_rows = graph.timings.iter().any(|it| it.level == Level::Row)
        || graph.slots.iter().any(|(_, is_per_row, ..)| *is_per_row);
    if has_rows {
        // Rows of one value are not taken one by one, but side by side.
        kernel.code().local_get(WIDTH).i32_const(4).i32_ne().if_(BlockType::Empty);
        kernel.row_by_row();
        kernel.code().return_().end();
    }
    kernel.known = Level::Batch;
    kernel.update(VALUES, &[UNROLL * LANES, 1]);
    kernel.body
}

impl Kernel<'_> {
    fn code(&mut self) -> InstructionSink<'_> {
        self.body.instructions()
    }

    fn scalar(&self, node: usize) -> u32 {
        ADDRESSES + (self.graph.columns() + node) as u32
    }

    /// The local of a node, for one of the vectors of a turn.
    fn vector(&self, node: usize, turn: usize) -> u32 {
        let turn = if self.graph.timings[node].level <= self.known { 0 } else { turn };
        self.scalar((1 + turn) * self.graph.nodes.len() + node)
    }

    fn get(&mut self, node: usize, turn: usize) {
        let local = self.vector(node, turn);
        self.code().local_get(local);
    }

    fn set(&mut self, node: usize, turn: usize) {
        let local = self.vector(node, turn);
        self.code().local_set(local);
    }

    fn address(&mut self, column: usize, offset: u32) -> InstructionSink<'_> {
        self.code().local_get(ADDRESSES + column as u32).local_get(offset).i32_add();
        self.code()
    }

    fn apply(&mut self, operation: Operation) {
        operation.code().1.iter().for_each(|it| _ = self.body.instruction(it));
    }

    fn begin(&mut self) {
        let graph = self.graph;
        for count in [VALUES, WIDTH] {
            self.code().local_get(count).i32_const(2).i32_shl().local_set(count);
        }
        for column in 0..graph.columns() {
            self.code()
                .local_get(COLUMNS)
                .i32_load(at(4 * column))
                .local_set(ADDRESSES + column as u32);
        }
        for place in (0..graph.nodes.len()).filter(|&it| graph.timings[it].level == Level::Batch) {
            for &argument in graph.nodes[place].arguments() {
                let local = self.scalar(argument);
                self.code().local_get(local);
            }
            match graph.nodes[place] {
                Node::Constant(bits) => _ = self.code().f64_const(f64::from_bits(bits).into()),
                Node::Scalar(index) => _ = self.code().local_get(SCALARS).f64_load(at(8 * index)),
                Node::Apply(operation, _) => {
                    operation.code().0.iter().for_each(|it| _ = self.body.instruction(it));
                }
                Node::Column(_) | Node::Reduce(..) => unreachable!("these differ from row to row"),
            }
            let local = self.scalar(place);
            self.code().local_tee(local).f32_demote_f64().f32x4_splat();
            self.set(place, 0);
        }
    }

    /// Repeats `body` while `values` more are left before the offset `end`.
    fn repeat(&mut self, end: u32, values: usize, body: impl FnOnce(&mut Self)) {
        let bytes = 4 * values as i32;
        self.code().block(BlockType::Empty).loop_(BlockType::Empty);
        self.code().local_get(NEXT).i32_const(bytes).i32_add().local_get(end).i32_gt_u().br_if(1);
        body(self);
        self.code().local_get(NEXT).i32_const(bytes).i32_add().local_set(NEXT).br(0).end().end();
    }

    /// Computes a node for the `values` at `offset`.
    fn compute(&mut self, place: usize, offset: u32, values: usize, turn: usize) {
        let node = &self.graph.nodes[place];
        node.arguments().iter().for_each(|&argument| self.get(argument, turn));
        match *node {
            Node::Column(column) if values == 1 => {
                _ = self.address(column, offset).v128_load32_splat(at(0))
            }
            Node::Column(column) => {
                _ = self.address(column, offset).v128_load(at(4 * LANES * turn))
            }
            Node::Apply(operation, _) => self.apply(operation),
            // In a row of one value, that is its sum.
            Node::Reduce(..) => {}
            Node::Constant(_) | Node::Scalar(_) => unreachable!("these are known for the batch"),
        }
        self.set(place, turn);
    }

    fn store(&mut self, (column, node): (usize, usize), offset: u32, values: usize, turn: usize) {
        self.address(column, offset);
        self.get(node, turn);
        match values {
            1 => self.code().v128_store32_lane(at(0), 0),
            _ => self.code().v128_store(at(4 * LANES * turn)),
        };
    }

    /// Updates the values up to the offset `end`, in turns of each of the `sizes`.
    fn update(&mut self, end: u32, sizes: &[usize]) {
        let (graph, known) = (self.graph, self.known);
        let stores = Vec::from_iter(graph.stores().filter(|it| graph.level_of(it.0) > Some(known)));
        let needed = graph.needed(stores.iter().map(|it| it.1), |level| level <= known);
        for &values in sizes {
            self.repeat(end, values, |own| {
                // All is read before any of it is written, so that no load waits on a store.
                for turn in 0..values.div_ceil(LANES) {
                    needed.iter().for_each(|&node| own.compute(node, NEXT, values, turn));
                }
                for turn in 0..values.div_ceil(LANES) {
                    stores.iter().for_each(|&store| own.store(store, NEXT, values, turn));
                }
            });
        }
    }

    fn row_by_row(&mut self) {
        let graph = self.graph;
        self.known = Level::Row;
        self.code().block(BlockType::Empty).loop_(BlockType::Empty);
        self.code().local_get(END).local_tee(START).local_get(VALUES).i32_ge_u().br_if(1);
        self.code().local_get(START).local_get(WIDTH).i32_add().local_set(END);
        for pass in 0..=graph.passes() {
            let is_due = |&it: &usize| {
                (graph.timings[it].level, graph.timings[it].passes) == (Level::Row, pass)
            };
            let (mut reductions, mut others) = (Vec::new(), Vec::new());
            for place in (0..graph.nodes.len()).filter(is_due) {
                match graph.nodes[place] {
                    Node::Reduce(operation, [argument]) => {
                        reductions.push((place, operation, argument))
                    }
                    _ => others.push(place),
                }
            }
            if !reductions.is_empty() {
                self.reduce(&reductions);
            }
            others.into_iter().for_each(|node| self.compute(node, ROW, 1, 0));
        }
        self.code().local_get(START).local_set(NEXT);
        self.update(END, &[LANES, 1]);
        for store in graph.stores().filter(|it| graph.level_of(it.0) == Some(Level::Row)) {
            self.store(store, ROW, 1, 0);
        }
        self.code().local_get(ROW).i32_const(4).i32_add().local_set(ROW).br(0).end().end();
    }

    /// One pass over a row. Each reduction has its node, its operation and its argument.
    fn reduce(&mut self, reductions: &[(usize, Operation, usize)]) {
        let needed =
            self.graph.needed(reductions.iter().map(|it| it.2), |level| level <= Level::Row);
        let gather = |own: &mut Self, values| {
            own.repeat(END, values, |own| {
                needed.iter().for_each(|&node| own.compute(node, NEXT, values, 0));
                for &(node, operation, argument) in reductions {
                    [node, argument].into_iter().for_each(|it| own.get(it, 0));
                    own.apply(operation);
                    own.set(node, 0);
                }
            });
        };
        for &(node, operation, _) in reductions {
            self.body.instruction(&splat(operation.neutral().unwrap_or_default()));
            self.set(node, 0);
        }
        self.code().local_get(START).local_set(NEXT);
        gather(self, LANES);
        // Each lane takes in its neighbour and then the other pair, so that all have the whole.
        for (&(node, operation, _), distance) in reductions.iter().flat_map(|it| [(it, 4), (it, 8)])
        {
            (0..3).for_each(|_| self.get(node, 0));
            self.code().i8x16_shuffle(std::array::from_fn(|byte| byte as u8 ^ distance));
            self.apply(operation);
            self.set(node, 0);
        }
        gather(self, 1);
    }
}
