import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import kafka.tools.StorageTool;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.RetriableException;

/**
 * Runs loads on Kafka, and administers it. Each line of input is a command, with tabs between its words, and is
 * answered with a line of JSON. After an error it ends.
 */
public final class Main {
    private static final String CLUSTER_ID = "YWJyZWFzdC1rYWZrYS0wMQ";
    private static final int NODES = 3;
    private static final String FETCHERS = "num.replica.fetchers";

    private Main() {}

    public static void main(String[] arguments) throws Exception {
        ObjectMapper json = new ObjectMapper();
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            List<String> words = List.of(line.split("\t"));
            try {
                System.out.println(json.writeValueAsString(run(words.get(0), new Options(words.subList(1, words.size())))));
            } catch (Exception error) {
                System.out.println(json.writeValueAsString(Map.of("error", error.toString())));
                System.exit(1);
            }
        }
    }

    private static Map<String, Object> run(String command, Options options) throws Exception {
        return switch (command) {
            case "produce" -> new Load(options).produce();
            case "consume" -> new Load(options).consume();
            case "e2e" -> new Load(options).endToEnd();
            case "transact" -> new Transactions(options).produce();
            case "read-committed" -> new Transactions(options).readCommitted();
            case "follow" -> Follower.run(options);
            case "version" -> Map.of("version", kafkaVersion() + ", on Java " + Runtime.version());
            case "format" -> format(options.text("config"));
            default -> administer(command, options);
        };
    }

    private static String kafkaVersion() throws IOException {
        Properties build = new Properties();
        try (InputStream text = Admin.class.getResourceAsStream("/kafka/kafka-version.properties")) {
            build.load(text);
        }
        return build.getProperty("version");
    }

    private static Map<String, Object> format(String config) {
        String[] words = {"format", "--cluster-id", CLUSTER_ID, "--config", config};
        if (StorageTool.execute(words, new PrintStream(OutputStream.nullOutputStream())) != 0) {
            throw new IllegalStateException("cannot format the storage of " + config);
        }
        return Map.of();
    }

    private static Map<String, Object> administer(String command, Options options) throws Exception {
        try (Admin admin = Admin.create(options.connection())) {
            switch (command) {
                case "controller" -> {
                    return Map.of("controller", admin.describeMetadataQuorum().quorumInfo().get().leaderId());
                }
                case "coordinator" -> {
                    String id = Transactions.id(0);
                    return Map.of("node", admin.describeTransactions(List.of(id)).all().get().get(id).coordinatorId());
                }
                case "create" -> {
                    await(options, () -> admin.describeCluster().nodes().get().size() == NODES);
                    admin.createTopics(List.of(topic(options))).all().get();
                }
                case "await" -> await(options, () -> inSync(admin, options.text("topic")));
                case "alter" -> admin.incrementalAlterConfigs(Map.of(
                        new ConfigResource(ConfigResource.Type.TOPIC, options.text("topic")),
                        List.of(new AlterConfigOp(
                                new ConfigEntry(options.text("name"), options.text("value")),
                                AlterConfigOp.OpType.SET)))).all().get();
                case "raise-factor" -> raiseFactor(admin, options.text("topic"));
                case "fetchers" -> lowerFetchers(admin, options);
                case "delete" -> admin.deleteTopics(List.of(options.text("topic"))).all().get();
                default -> throw new IllegalArgumentException("there is no command " + command);
            }
        }
        return Map.of();
    }

    private static void raiseFactor(Admin admin, String topic) throws Exception {
        Map<TopicPartition, Optional<NewPartitionReassignment>> plan = new HashMap<>();
        for (var partition : admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions()) {
            var nodes = Stream.concat(partition.replicas().stream().map(Node::id), Stream.of(1, 2, 3)).distinct();
            plan.put(new TopicPartition(topic, partition.partition()), Optional.of(new NewPartitionReassignment(nodes.toList())));
        }
        admin.alterPartitionReassignments(plan).all().get();
        while (!admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions().stream()
                .allMatch(partition -> partition.replicas().size() == NODES)) {
            Thread.sleep(20);
        }
    }

    /** Kafka lets the number of replica fetchers be at most halved in one step. */
    private static void lowerFetchers(Admin admin, Options options) throws Exception {
        for (int node = 1; node <= NODES; node++) {
            var broker = new ConfigResource(ConfigResource.Type.BROKER, String.valueOf(node));
            Callable<Long> current = () ->
                    Long.valueOf(admin.describeConfigs(List.of(broker)).all().get().get(broker).get(FETCHERS).value());
            while (current.call() > options.number("count", 1)) {
                long next = Math.max(current.call() / 2, options.number("count", 1));
                var change = new AlterConfigOp(new ConfigEntry(FETCHERS, String.valueOf(next)), AlterConfigOp.OpType.SET);
                admin.incrementalAlterConfigs(Map.of(broker, List.of(change))).all().get();
                await(options, () -> current.call() == next);
            }
        }
    }

    private static NewTopic topic(Options options) {
        String name = options.text("topic");
        NewTopic topic = options.has("replicas")
                ? new NewTopic(name, Map.of(0, Arrays.stream(options.text("replicas").split(",")).map(Integer::valueOf).toList()))
                : new NewTopic(name, (int) options.number("partitions", 1), (short) options.number("replication-factor", 1));
        var settings = Arrays.stream(options.text("config").split(",")).map(setting -> setting.split("="));
        return topic.configs(settings.collect(Collectors.toMap(pair -> pair[0], pair -> pair[1])));
    }

    private static boolean inSync(Admin admin, String topic) throws Exception {
        var partitions = admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions();
        // Only a leader that has opened its log answers this.
        admin.listOffsets(partitions.stream().collect(
                Collectors.toMap(it -> new TopicPartition(topic, it.partition()), it -> OffsetSpec.latest()))).all().get();
        return partitions.stream().allMatch(partition -> partition.isr().size() == partition.replicas().size());
    }

    private static void await(Options options, Callable<Boolean> condition) throws Exception {
        for (long start = System.nanoTime(); System.nanoTime() - start < options.timeout().toNanos(); Thread.sleep(20)) {
            try {
                if (condition.call()) {
                    return;
                }
            } catch (ExecutionException error) {
                if (!(error.getCause() instanceof RetriableException)) {
                    throw error;
                }
            }
        }
        throw new IllegalStateException("the cluster was not ready in time");
    }
}
