//! What the fixed rules say of a name or an inode.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Marks {
    pub flags: u32,
    /// Names the narrowest granted path that holds the file. A narrower path has a greater number.
    pub granted: u32,
    /// The same for a program that grants are given to.
    pub grantee: u32,
    /// For a program: [`crate::label::Actor`] flags that it starts with.
    pub actor_flags: u32,
}

impl Marks {
    pub const CREDENTIAL: u32 = 1;
    /// turnguard's own state, which guarded processes may not read.
    pub const PRIVATE: u32 = 1 << 1;
    pub const AUTOSTART: u32 = 1 << 2;
    /// turnguard's own files and the settings of its hooks, which guarded processes may not change.
    pub const PROTECTED: u32 = 1 << 3;
    pub const DELEGATING_SOCKET: u32 = 1 << 4;
    pub const CREDENTIAL_SOCKET: u32 = 1 << 5;
    /// The configuration, not the built-in list, made this a credential.
    pub const CONFIGURED: u32 = 1 << 6;
    /// The flags that stay with an inode, whatever it is called.
    pub const LASTING: u32 = (1 << 7) - 1;

    pub const AGENT_SOCKET: u32 = 1 << 7;
    /// Exempts a file from a rule on its name or its folder.
    pub const NOT_CREDENTIAL: u32 = 1 << 8;
    pub const NOT_AUTOSTART: u32 = 1 << 9;
    pub const NOT_PROTECTED: u32 = 1 << 10;

    pub const LAUNCHER: u32 = 1 << 11;
    /// Sets up a unit or a container from inside its cgroup, so enrolment waits for the next program.
    pub const STARTER: u32 = 1 << 12;
    pub const ENV: u32 = 1 << 13;
    pub const SHELL: u32 = 1 << 14;
    pub const CHANNEL: u32 = 1 << 15;

    /// The entry holds only for a path's last component, and not for a folder.
    pub const FILE_ONLY: u32 = 1 << 16;
    /// Longer patterns start with this one.
    pub const CONTINUES: u32 = 1 << 17;
    /// A runtime that starts further runtimes by running itself again, and talks to them over sockets.
    pub const RESTARTS_ITSELF: u32 = 1 << 18;
    /// Protected settings in which the runtime keeps its user's answers.
    pub const SAVED_BY_RUNTIME: u32 = 1 << 19;
    /// A start-up file that nothing reads outside a home.
    pub const ONLY_IN_HOMES: u32 = 1 << 20;
    /// systemd-resolved's socket, through which lookups would pass unseen.
    pub const NAME_SERVICE: u32 = 1 << 21;
    /// Shifts [`Self::LASTING`] flags to say what those longer patterns are.
    pub const LEADS_TO: u32 = 24;

    #[inline(always)]
    pub fn add(&mut self, other: &Self) {
        self.flags |= other.flags;
        self.granted = self.granted.max(other.granted);
        self.grantee = self.grantee.max(other.grantee);
    }
}

/// A grant's value is the [`Marks::LASTING`] flags that it lifts, and perhaps this.
pub const GRANT_TO_ANY_OWNER: u32 = 1 << 31;
