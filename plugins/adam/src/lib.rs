//! Adam: `torch.optim.Adam` for dense tensors, `torch.optim.SparseAdam` for tables.

mod rule;

sateen_sdk::export_optimizer!(rule::Adam<false>);
