// What the plugin answers. `cli/src/admin/ui` writes it.

export interface Answers {
  session: Session;
  overview: Overview;
  addresses: Addresses;
  address: Address;
  history: History;
  nodes: { all: number; nodes: Page<NodeMap> };
  node: NodeMap;
}

export interface Session {
  server: string;
  /** The only namespace that the user may read, or null for an admin. */
  tenant: string | null;
}

export interface Route {
  section: string;
  /** The address or the node, or empty for a list. */
  name: string;
  params: Record<string, string>;
}

export interface Context extends Route {
  session: Session;
  signal: AbortSignal;
}

export type Child = Node | string | number | null | undefined | false | Child[];
export type View = (context: Context) => Promise<Child>;
export type Tone = "ok" | "idle" | "warning" | "broken";
export type State = "attached" | "reserved" | "failing";
export type Counts = Partial<Record<State, number>>;

export interface Column<T> {
  title: string;
  cell: (row: T) => Child;
  class?: string;
  /** The plugin's name for it, if it can sort by it. */
  sort?: string;
}

export interface Page<T> {
  rows: T[];
  total: number;
  page: number;
  size: number;
}

export interface Finding {
  subject: string;
  state: "Ok" | "Warning" | "Broken";
  reason?: string;
  message: string;
  fix?: string;
}

export interface Row {
  namespace: string;
  name: string;
  selector: string;
  addresses: string[];
  /** What it has in place of addresses, if it is on a shared Gateway. */
  hostname: string | null;
  url: string | null;
  gateway: { namespace: string; name: string; port: number; addresses: string[] } | null;
  class: string | null;
  attachedTo: string | null;
  node: string | null;
  state: State;
  status: string;
  message: string | null;
  admits: string | null;
}

export interface Usage {
  class: string;
  isDefault: boolean;
  delivery?: string;
  family: string;
  ranges: string[];
  size: number | null;
  attached: number;
  idle: number;
  released: number;
  free: number | null;
  waiting: number;
  status: string;
}

export interface Allowance {
  class: string;
  isDefault: boolean;
  delivery?: string;
  held: number;
  maxAddresses?: number;
  restingCount: number;
}

export interface Overview {
  readAt: string;
  /** Whether the plugin has yet to read the classes' use and the nodes. */
  isPreview: boolean;
  counts: Counts;
  classes: Usage[];
  allowances: Allowance[];
  failing: Page<Row>;
  nodes: number;
  problems: Page<Finding>;
}

export interface Addresses {
  readAt: string;
  /** Whether the plugin has read only a few addresses so far. */
  isPreview: boolean;
  all: number;
  counts: Counts;
  classes: string[];
  /** The search, if it is one address. */
  asked: string | null;
  table: Page<Row>;
}

export interface Rates {
  bytesIn: number;
  bytesOut: number;
  packetsIn: number;
  packetsOut: number;
  drops: number;
}

export type Paths = Record<string, { packets: number; bytes: number }>;

export interface Programmed {
  backend: string;
  egress: string;
  admits: string;
  sources: string;
  counters: { in: Paths; out: Paths; drops: Record<string, number> };
}

export interface Flow {
  protocol: string;
  flow: { peer: string; public: string; backend: string; openedBy: string; state: string; expiresIn: number };
}

export interface Live {
  kernel: Programmed;
  perSecond: Rates | null;
  flows: Flow[];
  maxFlows: number;
  flowsFailure: Finding | null;
}

export interface Address {
  address: string | null;
  row: Row | null;
  findings: Finding[];
  node: string | null;
  live: Live | null;
}

export interface History {
  at: [string, string] | null;
  records: Page<{
    holder: { address: string; namespace: string; kind: string; name: string };
    from: string;
    until: string | null;
    certain: boolean | null;
  }>;
  caveats: string[];
}

export interface Line {
  address: string;
  workload: string | null;
  role: string | null;
  kernel: Programmed | null;
  perSecond: Rates | null;
  drift: Finding | null;
}

export interface NodeMap {
  name: string;
  report: {
    version: string;
    datapath: string;
    datapathReason: string;
    uplinks: string[];
    maxAddresses: number;
  } | null;
  answers: boolean;
  findings: Finding[];
  addresses: number;
  drifted: number;
  perSecond: Rates | null;
  table: Page<Line>;
}
