//! A folder in memory, which fills up, fails to sync and loses power.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::rc::Rc;

use brokerd_protocol::Encoding;

use crate::change::Metadata;
use crate::folder::Folder;
use crate::scan::Catalog;

/// What reaches the disk whole or not at all. A small one tears more records.
const SECTOR: usize = 64;

/// A message in queue 1, in the place that its key gives it.
pub fn metadata(key: u64) -> Metadata {
    Metadata {
        key,
        queue: 1,
        serial: key,
        priority: 0,
        failures: 0,
        is_suspect: false,
        is_delayed: false,
        since: 0,
        ttl: None,
        encoding: Encoding::RAW,
        headers: Box::default(),
        owner: None,
    }
}

/// Each unfinished message of a log with its payload, by its key.
pub fn messages_of(catalog: &mut Catalog<impl Folder>) -> BTreeMap<u64, (Metadata, Vec<u8>)> {
    let mut messages = BTreeMap::new();
    for number in catalog.numbers() {
        for entry in catalog.entries_in(number).expect("the log is sound") {
            messages.insert(entry.key, catalog.whole_message(entry).expect("the log is sound"));
        }
    }
    messages
}

#[derive(Clone, Default)]
struct Inode {
    cached: Vec<u8>,
    on_disk: Vec<u8>,
    dirty: BTreeSet<usize>,
}

impl Inode {
    fn touch(&mut self, start: usize, end: usize) {
        self.dirty.extend(start / SECTOR..end.div_ceil(SECTOR));
    }

    /// Writes the dirty sectors that `is_written` picks, and takes them all for clean.
    fn write_back(&mut self, len: usize, mut is_written: impl FnMut() -> bool) {
        self.on_disk.resize(len, 0);
        for start in std::mem::take(&mut self.dirty).into_iter().map(|sector| sector * SECTOR) {
            let end = (start + SECTOR).min(len).min(self.cached.len());
            if start < end && is_written() {
                self.on_disk[start..end].copy_from_slice(&self.cached[start..end]);
            }
        }
    }
}

type Names = BTreeMap<String, usize>;

#[derive(Clone, Default)]
pub struct Machine {
    inodes: Vec<Inode>,
    names: Names,
    /// The names as they were at their last sync, and before each change since.
    earlier_names: Vec<Names>,
    /// How many more changes work. After that, the process is as good as dead.
    pub fuse: Option<u64>,
    /// The most bytes that the files may have.
    pub capacity: Option<usize>,
    /// How many of the next syncs fail, and lose half of what they should have written.
    pub failing_syncs: u64,
    pub bytes_read: usize,
}

impl Machine {
    pub fn used(&self) -> usize {
        self.names.values().map(|&inode| self.inodes[inode].cached.len()).sum()
    }

    pub fn bytes(&mut self, name: &str) -> &mut Vec<u8> {
        &mut self.inodes[self.names[name]].cached
    }

    fn inode(&mut self, name: &str) -> io::Result<&mut Inode> {
        Ok(&mut self.inodes[*self.names.get(name).ok_or(io::ErrorKind::NotFound)?])
    }

    fn change_names(&mut self) -> &mut Names {
        self.earlier_names.push(self.names.clone());
        &mut self.names
    }
}

/// Clones share one machine.
#[derive(Clone, Default)]
pub struct Simulated(Rc<RefCell<Machine>>);

impl Simulated {
    pub fn machine(&self) -> RefMut<'_, Machine> {
        self.0.borrow_mut()
    }

    /// What a power cut might leave. `below` draws a number below its argument.
    pub fn after_power_cut(&self, mut below: impl FnMut(u64) -> u64) -> Self {
        let (old, mut new) = (self.machine(), Machine::default());
        let step = below(old.earlier_names.len() as u64 + 1) as usize;
        let eagerness = below(5);
        for (name, &inode) in old.earlier_names.get(step).unwrap_or(&old.names) {
            let mut inode = old.inodes[inode].clone();
            let [old_len, new_len] = [inode.on_disk.len(), inode.cached.len()];
            let between =
                old_len.min(new_len) + below(old_len.abs_diff(new_len) as u64 + 1) as usize;
            inode.write_back([old_len, new_len, between][below(3) as usize], || {
                below(4) < eagerness
            });
            inode.cached.clone_from(&inode.on_disk);
            new.names.insert(name.clone(), new.inodes.len());
            new.inodes.push(inode);
        }
        Self(Rc::new(new.into()))
    }

    fn change(&self) -> io::Result<RefMut<'_, Machine>> {
        let mut machine = self.machine();
        if let Some(fuse) = &mut machine.fuse {
            *fuse = fuse.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
        }
        Ok(machine)
    }
}

impl Folder for Simulated {
    fn path(&self) -> &Path {
        Path::new("simulated")
    }

    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.machine().names.keys().cloned().collect())
    }

    fn len(&self, name: &str) -> io::Result<u64> {
        Ok(self.machine().inode(name)?.cached.len() as u64)
    }

    fn read_at(&mut self, name: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.machine().bytes_read += bytes.len();
        bytes
            .copy_from_slice(&self.machine().inode(name)?.cached[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn create(&mut self, name: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let inode = machine.inodes.len();
        machine.inodes.push(Inode::default());
        machine.change_names().insert(name.into(), inode);
        Ok(())
    }

    fn write_at(&mut self, name: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut machine = self.change()?;
        let room = machine.capacity.map_or(bytes.len(), |most| most.saturating_sub(machine.used()));
        let (inode, start) = (machine.inode(name)?, offset as usize);
        assert!(start <= inode.cached.len(), "a write leaves a hole");
        let end = (start + bytes.len()).min(inode.cached.len() + room);
        inode.cached.resize(end.max(inode.cached.len()), 0);
        inode.cached[start..end].copy_from_slice(&bytes[..end - start]);
        inode.touch(start, end);
        if end - start < bytes.len() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn truncate(&mut self, name: &str, len: u64) -> io::Result<()> {
        let mut machine = self.change()?;
        let inode = machine.inode(name)?;
        assert!(len as usize <= inode.cached.len(), "a cut makes a file longer");
        inode.touch(len as usize, inode.cached.len());
        inode.cached.truncate(len as usize);
        Ok(())
    }

    fn sync(&mut self, name: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let fails = machine.failing_syncs > 0;
        machine.failing_syncs -= u64::from(fails);
        let (inode, mut is_even) = (machine.inode(name)?, false);
        inode.write_back(inode.cached.len(), || {
            is_even = !is_even;
            is_even || !fails
        });
        if fails { Err(io::Error::other("the sync failed")) } else { Ok(()) }
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        let mut machine = self.change()?;
        let names = machine.change_names();
        let inode = names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        names.insert(to.into(), inode);
        Ok(())
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.change()?.change_names().remove(name);
        Ok(())
    }

    fn sync_names(&mut self) -> io::Result<()> {
        self.change()?.earlier_names.clear();
        Ok(())
    }
}
