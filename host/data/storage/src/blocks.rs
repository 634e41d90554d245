//! A shard's blocks, in the order of their parameters' ids.

use std::ops::{Index, IndexMut};

use sateen_model::{ParameterId, Refusal, prefetch_all};

use crate::Schema;
use crate::block::Block;
use crate::schema::dropped;

/// The ids lie side by side, so finding a block touches little memory. A block keeps its place
/// until another is added or removed.
#[derive(Default)]
pub(crate) struct Blocks {
    ids: Vec<ParameterId>,
    #[expect(clippy::vec_box, reason = "adding a block moves the later ones, and they are large")]
    blocks: Vec<Box<Block>>,
}

impl Blocks {
    pub(crate) fn len(&self) -> usize {
        self.ids.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub(crate) fn ids(&self) -> &[ParameterId] {
        &self.ids
    }

    pub(crate) fn place(&self, id: ParameterId) -> Option<usize> {
        self.ids.binary_search(&id).ok()
    }

    /// Starts loading a parameter's block. A step has few ids for each block of a model with many
    /// tables, and would otherwise wait for the blocks one after another.
    pub(crate) fn prefetch(&self, id: ParameterId) {
        self.get(&id).into_iter().for_each(prefetch_all);
    }

    /// The place of the block of just this parameter, and not of another that has its name.
    pub(crate) fn place_of(&self, schema: &Schema) -> Result<usize, Refusal> {
        let parameter = &schema.parameter;
        let place = self.place(parameter.id());
        let place = place.ok_or_else(|| parameter.invalid("it was dropped, or not declared"))?;
        let is_same = self[place].schema.parameter.generation() == parameter.generation();
        if is_same { Ok(place) } else { Err(dropped(parameter)) }
    }

    pub(crate) fn of(&mut self, schema: &Schema) -> Result<&mut Block, Refusal> {
        self.place_of(schema).map(|place| &mut self[place])
    }

    pub(crate) fn get(&self, id: &ParameterId) -> Option<&Block> {
        self.place(*id).map(|place| &self[place])
    }

    pub(crate) fn get_mut(&mut self, id: &ParameterId) -> Option<&mut Block> {
        self.place(*id).map(|place| &mut self[place])
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().map(|block| &**block)
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.blocks.iter_mut().map(|block| &mut **block)
    }

    /// Adds the block of a parameter that has none.
    pub(crate) fn insert(&mut self, block: Block) {
        let id = block.schema.parameter.id();
        let place = self.ids.partition_point(|&other| other < id);
        self.ids.insert(place, id);
        self.blocks.insert(place, block.into());
    }

    pub(crate) fn remove(&mut self, id: &ParameterId) -> Option<Box<Block>> {
        let place = self.place(*id)?;
        self.ids.remove(place);
        Some(self.blocks.remove(place))
    }
}

impl Index<usize> for Blocks {
    type Output = Block;

    fn index(&self, place: usize) -> &Block {
        &self.blocks[place]
    }
}

impl IndexMut<usize> for Blocks {
    fn index_mut(&mut self, place: usize) -> &mut Block {
        &mut self.blocks[place]
    }
}
