//! Giving each namespace a spill file, and its share of the bound.

use std::sync::Once;

use crate::config::Config;
use crate::server::namespace::Namespace;
use crate::server::spill;

pub(super) fn arrange(namespace: &mut Namespace, config: &Config) {
    static WARNING: Once = Once::new();
    if namespace.spill_file().is_none() && config.spill_size != Some(0) {
        let file = spill::create_file(config.spill_dir.as_deref(), config.state_dir.as_deref());
        if let Err(cause) = file.and_then(|it| namespace.spill_to(it).map_err(|it| it.to_string()))
        {
            WARNING.call_once(|| {
                tracing::warn!(
                    "nothing will spill, so puts wait when memory is full ({cause}); set spill_dir to \
                     a directory on a disk, or spill_size to 0"
                );
            });
        }
    }
    let share = |file| spill::size_for(file, config.spill_size, config.namespaces.len() as u64);
    namespace.set_spill_size(namespace.spill_file().map_or(0, share));
}
