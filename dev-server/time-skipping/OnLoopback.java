import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.temporal.internal.testservice.GRPCServerHelper;
import io.temporal.internal.testservice.TestServicesStarter;
import java.net.InetSocketAddress;

/**
 * Starts Temporal's time-skipping server on the given port, as its own main class does.
 *
 * <p>That class listens on every interface, and can outlive the process that started it.
 */
public class OnLoopback {
  public static void main(String[] args) throws Exception {
    var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(args[0]));
    var builder = NettyServerBuilder.forAddress(address);
    var services = new TestServicesStarter(true, 0).getServices();
    GRPCServerHelper.registerServicesAndHealthChecks(services, builder);
    builder.build().start();
    ProcessHandle.current().parent().orElseThrow().onExit().join();
    System.exit(0);
  }
}
